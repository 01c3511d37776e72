import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Many producers, each with its own connection and one message in flight. */
public class KafkaWaiting extends Driver {
    private final List<KafkaProducer<byte[], byte[]>> producers = new ArrayList<>();
    private final ExecutorService threads = Executors.newCachedThreadPool();
    private final long fewUntil =
        System.nanoTime() + (long) (0.75e9 * order.get("warm_up_seconds").asDouble());

    KafkaWaiting() throws Exception {
        tuning.put("bootstrap.servers", servers);
        var bytes = new ByteArraySerializer();
        for (int n = order.get("waiting").asInt(); n > 0; n--) {
            producers.add(new KafkaProducer<>(tuning, bytes, bytes));
        }
    }

    @Override
    long load(long start, long end) throws Exception {
        List<Callable<Long>> loops = new ArrayList<>();
        // Hundreds of busy threads would starve the compilers, so the warm-up begins with two.
        var active = end < fewUntil ? producers.subList(0, 2) : producers;
        for (var producer : active) loops.add(() -> sendUntil(producer, end));
        long sent = 0;
        for (var loop : threads.invokeAll(loops)) sent += loop.get();
        return sent;
    }

    private long sendUntil(KafkaProducer<byte[], byte[]> producer, long end) throws Exception {
        long sent = 0;
        do {
            producer.send(new ProducerRecord<>(topic, values[(int) (sent++ % values.length)])).get();
        } while (System.nanoTime() < end);
        return sent;
    }

    public static void main(String[] arguments) throws Exception {
        new KafkaWaiting().carryOut();
    }
}
