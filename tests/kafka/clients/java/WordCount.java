import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.processor.StateRestoreListener;

/**
 * Counts the words of the topic "lines" into "counts", until stdin ends. Its arguments
 * are settings, as NAME=VALUE. It prints "restored N" for each part of its state that it restores.
 */
public class WordCount implements StateRestoreListener {
    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        for (String setting : arguments) settings.put(setting.split("=")[0], setting.split("=")[1]);
        var text = Serdes.String();
        var builder = new StreamsBuilder();
        builder.stream("lines", Consumed.with(text, text))
            .flatMapValues(line -> List.of(line.split(" ")))
            .groupBy((key, word) -> word, Grouped.with(text, text))
            .count()
            .toStream()
            .mapValues(count -> count.toString())
            .to("counts", Produced.with(text, text));
        try (var streams = new KafkaStreams(builder.build(), settings)) {
            streams.setGlobalStateRestoreListener(new WordCount());
            streams.setStateListener((now, before) -> {
                if (now == KafkaStreams.State.ERROR) Runtime.getRuntime().halt(1);
            });
            streams.start();
            System.in.read();
            // By default it stays a member, and its successor would wait out the 45 s session.
            streams.close(CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP));
        }
    }

    @Override
    public void onRestoreStart(TopicPartition partition, String store, long start, long end) {}

    @Override
    public void onBatchRestored(TopicPartition partition, String store, long end, long count) {}

    @Override
    public void onRestoreEnd(TopicPartition partition, String store, long count) {
        System.out.println("restored " + count);
    }
}
