import java.io.IOException;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.function.Predicate;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.msgpack.core.MessagePack;
import org.msgpack.core.MessagePacker;
import org.msgpack.value.Value;

/**
 * Takes a lease, renews it and releases it, with only org.apache.kafka:kafka-clients and
 * org.msgpack:msgpack-core.
 *
 * <pre>java -cp 'jars/*' LeaseExample.java HOST:PORT PREFIX GPUS</pre>
 */
public final class LeaseExample implements AutoCloseable {
    private static final Duration RESEND_AFTER = Duration.ofSeconds(5);
    private static final int ATTEMPTS = 12;
    private static final int WAIT_S = 30;

    private final String requestId = "java-" + UUID.randomUUID();
    private final String secret = UUID.randomUUID().toString();
    private final String requestsTopic;
    private final KafkaProducer<byte[], byte[]> producer;
    private final KafkaConsumer<String, byte[]> consumer;
    private long nonce;

    private LeaseExample(String brokers, String prefix) {
        Map<String, Object> config = Map.of("bootstrap.servers", brokers);
        requestsTopic = prefix + ".requests";
        producer =
                new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
        consumer =
                new KafkaConsumer<>(config, new StringDeserializer(), new ByteArrayDeserializer());
        var answers = new TopicPartition(prefix + ".matches", 0);
        consumer.assign(List.of(answers));
        consumer.seekToEnd(List.of(answers));
        // The seek is lazy. Finish it before sending, or a quick answer would be missed.
        consumer.position(answers);
    }

    public static void main(String[] args) throws Exception {
        if (args.length != 3) {
            System.err.println("usage: LeaseExample HOST:PORT PREFIX GPUS");
            System.exit(2);
        }
        boolean wasGranted;
        try (var example = new LeaseExample(args[0], args[1])) {
            wasGranted = example.lease(args[2]);
        }
        System.exit(wasGranted ? 0 : 3);
    }

    private boolean lease(String gpus) throws Exception {
        var profile = Map.of("gpu", gpus, "cpu", 2, "memory", "4g");
        Map<String, Object> request = Map.of("profile", profile, "wait_s", WAIT_S);
        var state = ask("request", request);
        while (text(state, "type").equals("queued")) {
            System.out.println("queued: " + text(state, "detail"));
            long seq = number(state, "seq");
            var change = await(answer -> answer.containsKey("seq") && number(answer, "seq") > seq);
            // Asking again is safe: it gives the present state.
            state = change != null ? change : ask("request", request);
        }
        if (!text(state, "type").equals("granted")) {
            System.out.println("not granted: " + text(state, "reason"));
            return false;
        }
        for (Value each : state.get("slots").asArrayValue()) {
            var slot = fields(each);
            var mask = text(fields(slot.get("env")), "CUDA_VISIBLE_DEVICES");
            System.out.println("granted " + requestId + " on " + text(slot, "node") + ": " + mask);
        }
        Map<String, Object> token = Map.of("token", number(state, "token"));
        // The work goes here, with a renewal every third of the TTL.
        System.out.println(text(ask("renew", token), "type"));
        System.out.println(text(ask("release", token), "reason"));
        return true;
    }

    /** Sends one message until its answer comes. */
    private Map<String, Value> ask(String type, Map<String, Object> body) throws Exception {
        long sent = ++nonce;
        var message = new HashMap<>(body);
        message.putAll(Map.of("v", 1, "type", type, "request_id", requestId));
        message.putAll(Map.of("secret", secret, "nonce", sent));
        var packer = MessagePack.newDefaultBufferPacker();
        pack(packer, message);
        for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
            producer.send(new ProducerRecord<>(requestsTopic, packer.toByteArray())).get();
            var answer = await(a -> a.containsKey("nonce") && number(a, "nonce") == sent);
            if (answer != null && text(answer, "type").equals("error")) {
                throw new IllegalArgumentException(text(answer, "detail"));
            } else if (answer != null) {
                return answer;
            }
        }
        throw new IOException("no allocator answered");
    }

    /** The next wanted answer about our request, or null if none comes in time. */
    private Map<String, Value> await(Predicate<Map<String, Value>> wanted) throws IOException {
        long deadline = System.nanoTime() + RESEND_AFTER.toNanos();
        while (System.nanoTime() - deadline < 0) {
            for (var record : consumer.poll(Duration.ofMillis(200))) {
                if (requestId.equals(record.key())) {
                    var unpacker = MessagePack.newDefaultUnpacker(record.value());
                    var answer = fields(unpacker.unpackValue());
                    if (wanted.test(answer)) {
                        // Leave what followed it in this poll for the next call.
                        var partition = new TopicPartition(record.topic(), record.partition());
                        consumer.seek(partition, record.offset() + 1);
                        return answer;
                    }
                }
            }
        }
        return null;
    }

    private static void pack(MessagePacker packer, Object value) throws IOException {
        if (value instanceof Map<?, ?> map) {
            packer.packMapHeader(map.size());
            for (var entry : map.entrySet()) {
                pack(packer, entry.getKey());
                pack(packer, entry.getValue());
            }
        } else if (value instanceof Integer || value instanceof Long) {
            packer.packLong(((Number) value).longValue());
        } else {
            packer.packString((String) value);
        }
    }

    private static Map<String, Value> fields(Value map) {
        var fields = new HashMap<String, Value>();
        map.asMapValue().map().forEach((k, v) -> fields.put(k.asStringValue().asString(), v));
        return fields;
    }

    private static String text(Map<String, Value> fields, String name) {
        return fields.get(name).asStringValue().asString();
    }

    private static long number(Map<String, Value> fields, String name) {
        return fields.get(name).asIntegerValue().asLong();
    }

    @Override
    public void close() {
        producer.close();
        consumer.close();
    }
}
