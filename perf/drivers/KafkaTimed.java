import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * A producer on a schedule and a consumer that follows it, on one partition. As in mq's bench,
 * message n is due at start + n / rate, and is timed from then until the poll that returns it.
 */
public class KafkaTimed extends Driver {
    private static final long TICK_NANOS = 1_000_000;
    private static final long GRACE_NANOS = 1_000_000_000;
    private static final long STEP_NANOS = 10_000;
    private static final int MOST_STEPS = 6_000_000;
    private static final int BURST_MESSAGES = 512;
    private static final Callback CHECK = (stored, error) -> {
        if (error != null) fail(error);
    };

    private final double intervalNanos = 1e9 / order.at("/load/rate").asDouble();
    private final KafkaProducer<byte[], byte[]> producer;
    private final int[] counts = new int[MOST_STEPS];
    private volatile long received;
    private long sent;

    KafkaTimed() throws Exception {
        tuning.put("bootstrap.servers", servers);
        producer = new KafkaProducer<>(tuning, new ByteArraySerializer(), new ByteArraySerializer());
        new Thread(this::follow).start();
    }

    @Override
    long load(long start, long end) {
        long total = (long) Math.ceil((end - start) / intervalNanos);
        long next = 0;
        for (long now = start; next < total && now < end + GRACE_NANOS; now = System.nanoTime()) {
            long due = Math.min(total, (long) ((now - start) / intervalNanos) + 1);
            for (long stop = Math.min(due, next + BURST_MESSAGES); next < stop; next++) {
                byte[] value = values[(int) (next % values.length)];
                ByteBuffer.wrap(value).putLong(start + (long) (next * intervalNanos));
                producer.send(new ProducerRecord<>(topic, value), CHECK);
            }
            if (next == due) LockSupport.parkNanos(now + TICK_NANOS - System.nanoTime());
        }
        producer.flush();
        sent += next;
        while (received < sent) LockSupport.parkNanos(TICK_NANOS);
        return next;
    }

    @Override
    Map<Integer, Integer> ages() {
        Map<Integer, Integer> ages = new HashMap<>();
        for (int steps = 0; steps < MOST_STEPS; steps++) {
            if (counts[steps] > 0) ages.put(steps, counts[steps]);
            counts[steps] = 0;
        }
        return ages;
    }

    private void follow() {
        var bytes = new ByteArrayDeserializer();
        var consumer = new KafkaConsumer<>(tuning, bytes, bytes);
        var partition = new TopicPartition(topic, 0);
        consumer.assign(List.of(partition));
        consumer.seek(partition, 0);
        while (true) {
            var records = consumer.poll(Duration.ofMillis(100));
            long now = System.nanoTime();
            for (var record : records) {
                long steps = (now - ByteBuffer.wrap(record.value()).getLong()) / STEP_NANOS;
                counts[(int) Math.min(steps, MOST_STEPS - 1)]++;
            }
            received += records.count();
        }
    }

    public static void main(String[] arguments) throws Exception {
        new KafkaTimed().carryOut();
    }
}
