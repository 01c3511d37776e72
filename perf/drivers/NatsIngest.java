import io.nats.client.JetStream;
import io.nats.client.Nats;
import io.nats.client.Options;
import io.nats.client.api.PublishAck;
import java.util.ArrayDeque;
import java.util.concurrent.CompletableFuture;

/** Publishes to a stream flat out, with a window of unacknowledged messages. */
public class NatsIngest extends Driver {
    private final int window = Integer.parseInt(tuning.getProperty("unacknowledged"));
    private final JetStream stream;

    NatsIngest() throws Exception {
        int bufferBytes = Integer.parseInt(tuning.getProperty("buffer.bytes"));
        Options options = Options.builder().server("nats://" + servers).bufferSize(bufferBytes)
            .maxMessagesInOutgoingQueue(2 * window).build();
        stream = Nats.connect(options).jetStream();
    }

    @Override
    long load(long start, long end) throws Exception {
        var unacknowledged = new ArrayDeque<CompletableFuture<PublishAck>>();
        long sent = 0;
        while (System.nanoTime() < end) {
            while (unacknowledged.size() < window) {
                unacknowledged.add(stream.publishAsync(topic, values[(int) (sent++ % values.length)]));
            }
            // Waiting for the last of a run first saves a wake-up for each of the others.
            unacknowledged.stream().skip(window / 4).findFirst().orElseThrow().get();
            for (int n = 0; n < window / 4; n++) unacknowledged.remove().get();
        }
        for (var acknowledgement : unacknowledged) acknowledgement.get();
        return sent;
    }

    public static void main(String[] arguments) throws Exception {
        new NatsIngest().carryOut();
    }
}
