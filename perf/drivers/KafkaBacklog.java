import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.kafka.tools.ConsumerPerformance;

/**
 * Runs kafka-consumer-perf-test once for each line on stdin, which holds its arguments. The tool
 * reads a topic only once, and would end before a JVM of its own was warm.
 */
public class KafkaBacklog {
    public static void main(String[] none) throws Exception {
        var harness = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = harness.readLine()) != null; ) {
            ConsumerPerformance.main(line.split(" "));
        }
    }
}
