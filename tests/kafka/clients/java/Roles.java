import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The roles of roles.py, played with Kafka's Java client. */
public class Roles extends Thread implements ConsumerRebalanceListener {
    private static final long SEND_INTERVAL_MILLIS = 20;
    private static final Duration POLL = Duration.ofMillis(200);
    private static final int ABORT_EVERY = 4;

    private final JsonNode order;
    private final String servers;
    private final Map<String, Object> settings = new HashMap<>();
    private volatile boolean stopping;
    private long askedNanos;

    Roles(JsonNode order, String servers) {
        super(order.get("name").asText());
        this.order = order;
        this.servers = servers;
        order.get("settings").properties().forEach(s -> settings.put(s.getKey(), s.getValue().asText()));
        setDaemon(true);
    }

    public static void main(String[] arguments) throws Exception {
        var orders = new BufferedReader(new InputStreamReader(System.in));
        var roles = new HashMap<String, Roles>();
        for (String line; (line = orders.readLine()) != null; ) {
            JsonNode order = new ObjectMapper().readTree(line);
            String name = order.get("name").asText();
            if (order.get("role").asText().equals("stop")) {
                roles.get(name).stopping = true;
            } else {
                roles.put(name, new Roles(order, arguments[0]));
                roles.get(name).start();
            }
        }
    }

    @Override
    public void run() {
        try {
            switch (ordered("role")) {
                case "produce" -> produce();
                case "consume" -> consume();
                case "copy" -> copy();
                default -> throw new IllegalArgumentException(ordered("role"));
            }
            say("stopped");
        } catch (Exception error) {
            fail(error);
        }
    }

    private void produce() throws InterruptedException {
        int count = 0;
        try (var producer = producer(settings)) {
            while (!stopping) {
                String value = String.valueOf(count++);
                producer.send(new ProducerRecord<>(ordered("topic"), value, value), (stored, error) -> {
                    if (error != null) fail(error);
                    else say("acknowledged", value, stored.partition(), stored.offset());
                });
                sleep(SEND_INTERVAL_MILLIS);
            }
        }
        say("sent", count);
    }

    private void consume() {
        try (var consumer = member(settings)) {
            while (pollsAgain()) {
                for (var record : consumer.poll(POLL)) {
                    say("read", askedNanos, System.nanoTime(), record.partition(), record.offset(), record.value());
                }
            }
        }
    }

    private void copy() {
        try (var consumer = member(Map.of("enable.auto.commit", false, "isolation.level", "read_committed"));
                var producer = producer(Map.of("transactional.id", getName()))) {
            producer.initTransactions();
            int transactions = 0;
            while (pollsAgain()) {
                var records = consumer.poll(POLL);
                if (records.isEmpty()) continue;
                producer.beginTransaction();
                try {
                    for (var record : records) {
                        producer.send(new ProducerRecord<>(ordered("output"), record.key(), record.value()));
                    }
                    producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
                    if (++transactions % ABORT_EVERY != 0) {
                        producer.commitTransaction();
                        say("committed");
                        continue;
                    }
                    producer.flush();
                } catch (KafkaException error) {
                    // After a fatal one the abort throws too.
                    error.printStackTrace();
                }
                producer.abortTransaction();
                say("aborted");
                for (var partition : records.partitions()) {
                    consumer.seek(partition, records.records(partition).get(0).offset());
                }
            }
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        moved("assigned", partitions);
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        moved("revoked", partitions);
    }

    private KafkaProducer<String, String> producer(Map<String, Object> changes) {
        var all = new HashMap<>(changes);
        all.put("bootstrap.servers", servers);
        return new KafkaProducer<>(all, new StringSerializer(), new StringSerializer());
    }

    private KafkaConsumer<String, String> member(Map<String, Object> changes) {
        var all = new HashMap<>(changes);
        all.put("bootstrap.servers", servers);
        all.put("group.id", ordered("group"));
        var consumer = new KafkaConsumer<>(all, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of(ordered("topic")), this);
        return consumer;
    }

    private boolean pollsAgain() {
        askedNanos = System.nanoTime();
        return !stopping;
    }

    private String ordered(String field) {
        return order.get(field).asText();
    }

    private void moved(String event, Collection<TopicPartition> partitions) {
        var numbers = new StringJoiner(" ");
        partitions.forEach(each -> numbers.add(String.valueOf(each.partition())));
        say(event, askedNanos, System.nanoTime(), numbers);
    }

    private void fail(Exception error) {
        error.printStackTrace();
        say("failed");
    }

    private void say(Object... words) {
        var line = new StringJoiner(" ").add(getName());
        for (Object word : words) line.add(word.toString());
        System.out.println(line);
    }
}
