import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Map;
import java.util.Properties;
import java.util.Random;

/** The Java side of protocol.py. A subclass supplies the load. */
abstract class Driver {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final int POOL_BYTES = 2_000_000;
    private static final double SLICE_SECONDS = 0.5;

    private final BufferedReader harness = new BufferedReader(new InputStreamReader(System.in));
    final JsonNode order = JSON.readTree(harness.readLine());
    final String servers = order.get("servers").asText();
    final String topic = order.get("topic").asText();
    final Properties tuning = JSON.convertValue(order.get("tuning"), Properties.class);
    final byte[][] values;

    Driver() throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        int size = order.at("/load/size_bytes").asInt();
        values = new byte[Math.max(2, POOL_BYTES / size)][size];
        Random source = new Random(0);
        for (byte[] value : values) source.nextBytes(value);
    }

    /** Sends from start until end, by System.nanoTime, and returns the acknowledged count. */
    abstract long load(long start, long end) throws Exception;

    /** The latencies since the last call, as in protocol.py. */
    Map<Integer, Integer> ages() {
        return Map.of();
    }

    final void carryOut() throws Exception {
        long warmUp = 0;
        long warm = System.nanoTime() + (long) (order.get("warm_up_seconds").asDouble() * 1e9);
        // In slices, or the first way out of the loop would throw its compiled code away.
        while (System.nanoTime() < warm) warmUp += loadFor(SLICE_SECONDS);
        ages();
        System.out.println("ready");
        harness.readLine();
        long start = System.nanoTime();
        long messages = loadFor(order.at("/load/duration_seconds").asDouble());
        double seconds = (System.nanoTime() - start) / 1e9;
        System.out.println(JSON.writeValueAsString(Map.of(
            "warm_up_messages", warmUp, "messages", messages, "seconds", seconds, "ages", ages())));
        harness.readLine();
        System.exit(0);
    }

    static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }

    private long loadFor(double seconds) throws Exception {
        long start = System.nanoTime();
        return load(start, start + (long) (seconds * 1e9));
    }
}
