// java Words.java train|test : a short run, in which the source is compiled and most code is still being warmed up.
import java.util.*;
import java.util.regex.*;
import java.util.stream.*;

public class Words {
    record Word(String text, int line) {}

    public static void main(String[] arguments) {
        var chance = new Random(arguments[0].hashCode());
        var pattern = Pattern.compile(arguments[0].equals("train") ? "[a-f]+\\d" : "\\d+[a-z]");
        var words = new ArrayList<Word>();
        for (int line = 0; line < 20_000; line++) {
            Matcher matcher = pattern.matcher(String.format("%x %s", chance.nextLong(), new UUID(chance.nextLong(), line)));
            while (matcher.find()) words.add(new Word(matcher.group(), line));
        }
        words.stream()
            .collect(Collectors.groupingBy(Word::text, TreeMap::new, Collectors.summarizingInt(Word::line)))
            .forEach((text, lines) -> { if (lines.getCount() > 20) System.out.println(text + " " + lines.getSum()); });
    }
}
