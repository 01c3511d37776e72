import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Random;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The Java side of protocol.py. It serves one order after another, so that it warms up once. */
public class KafkaClients {
    private static final ObjectMapper JSON = new ObjectMapper();

    interface Load extends AutoCloseable {
        /** Works until the end, by System.nanoTime, and returns the count of messages. */
        long run(long end);
    }

    /** Sends flat out, with one call for each message. */
    static class Producing implements Load {
        private static final int POOL_BYTES = 2_000_000;
        private static final Callback CHECK = (stored, error) -> {
            if (error != null) fail(error);
        };

        private final KafkaProducer<byte[], byte[]> producer;
        private final String topic;
        private final byte[][] values;

        Producing(Properties settings, String topic, int size) {
            this.topic = topic;
            producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
            values = new byte[Math.max(2, POOL_BYTES / size)][size];
            Random source = new Random(0);
            for (byte[] value : values) source.nextBytes(value);
        }

        public long run(long end) {
            long sent = 0;
            do sent += sendPool();
            while (System.nanoTime() < end);
            producer.flush();
            return sent;
        }

        private int sendPool() {
            for (byte[] value : values) producer.send(new ProducerRecord<>(topic, value), CHECK);
            return values.length;
        }

        public void close() {
            producer.close();
        }
    }

    /** Reads partition 0 from start to end, however long that takes. It checks every CRC. */
    static class Consuming implements Load {
        private final KafkaConsumer<byte[], byte[]> consumer;
        private final TopicPartition partition;
        private final long endOffset;
        private final int size;

        Consuming(Properties settings, String topic, int size) {
            this.size = size;
            consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
            partition = new TopicPartition(topic, 0);
            consumer.assign(List.of(partition));
            endOffset = consumer.endOffsets(List.of(partition)).get(partition);
        }

        public long run(long end) {
            consumer.seek(partition, 0);
            long read = 0;
            while (read < endOffset) read += poll();
            return read;
        }

        private int poll() {
            var records = consumer.poll(Duration.ofSeconds(1));
            for (var record : records) {
                if (record.value().length != size) fail(new Error("A value has the wrong size."));
            }
            return records.count();
        }

        public void close() {
            consumer.close();
        }
    }

    public static void main(String[] none) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        var harness = new BufferedReader(new InputStreamReader(System.in));
        for (String order; (order = harness.readLine()) != null; ) {
            try (Load load = loadOf(JSON.readTree(order))) {
                System.out.println("ready");
                for (String seconds; !(seconds = harness.readLine()).isEmpty(); ) {
                    long start = System.nanoTime();
                    long messages = load.run(start + (long) (Double.parseDouble(seconds) * 1e9));
                    double took = (System.nanoTime() - start) / 1e9;
                    System.out.println(JSON.writeValueAsString(Map.of("messages", messages, "seconds", took)));
                }
            }
            System.out.println("done");
        }
    }

    private static Load loadOf(JsonNode order) {
        Properties settings = JSON.convertValue(order.get("tuning"), Properties.class);
        settings.put("bootstrap.servers", order.get("servers").asText());
        String topic = order.get("topic").asText();
        int size = order.at("/load/size_bytes").asInt();
        boolean reads = order.at("/load/workload").asText().equals("consume");
        return reads ? new Consuming(settings, topic, size) : new Producing(settings, topic, size);
    }

    private static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
