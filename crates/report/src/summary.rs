//! The text form of `inspect`: the figures that a file stores, for people. Scripts read the JSON instead.

use indicatif::{DecimalBytes, HumanCount};
use serde_json::Value;

/// The keys that have a `before` and an `after`, with their labels.
const COMPARED: [(&str, &str); 6] = [
    ("/taken_branches", "Taken branches"),
    ("/taken_branches/moved", "  in moved code"),
    ("/instructions", "Instructions"),
    ("/hot_bytes", "Bytes that ran"),
    ("/cache_lines", "Cache lines touched"),
    ("/pages", "Pages touched"),
];

/// `facts` is the JSON of `inspect`. A line whose figures are absent is left out.
pub fn summary(facts: &Value) -> String {
    let facts = Facts(facts);
    let parts = [facts.file(), facts.profile(), facts.comparison(), facts.compiler_stats()];
    let parts = parts.into_iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    parts.collect::<Vec<_>>().join("\n\n")
}

/// Each `path` is a JSON pointer.
struct Facts<'a>(&'a Value);

impl Facts<'_> {
    fn number(&self, path: &str) -> Option<f64> {
        self.0.pointer(path)?.as_f64()
    }

    fn count(&self, path: &str) -> Option<HumanCount> {
        self.number(path).map(|count| HumanCount(count as u64))
    }

    fn size(&self, path: &str) -> Option<DecimalBytes> {
        self.number(path).map(|size| DecimalBytes(size as u64))
    }

    fn share(&self, path: &str) -> Option<String> {
        self.number(path).map(|share| format!("{:.1}%", share * 100.0))
    }

    fn text(&self, path: &str) -> Option<String> {
        self.0.pointer(path).filter(|value| !value.is_null()).map(plain)
    }

    fn entries(&self, path: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.0.pointer(path).and_then(Value::as_object).into_iter().flatten()
    }

    fn file(&self) -> Vec<String> {
        let count = |path| self.count(path).filter(|count| count.0 > 0).map(|count| count.to_string());
        let size = |path| self.size(path).filter(|size| size.0 > 0).map(|size| size.to_string());
        let list = |items: &[(Option<String>, &str)]| {
            let items = items.iter().filter_map(|(figure, noun)| Some(format!("{} {noun}", figure.as_ref()?)));
            Some(items.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
        };
        let functions = [
            (count("/functions/found"), "found"),
            (self.count("/functions/moved").map(|count| count.to_string()), "copied"),
            (count("/functions/shared"), "folded"),
            (count("/functions/unproved"), "unproved"),
            (count("/functions/without_room"), "without room"),
        ];
        let code = [
            (size("/bytes/code"), "old"),
            (size("/bytes/new"), "new"),
            (size("/bytes/trapped"), "trapped"),
            (size("/bytes/room"), "of room"),
        ];
        let pins = self.entries("/functions/pinned").map(|(reason, count)| {
            let size = self.size(&format!("/bytes/pinned/{reason}")).unwrap_or(DecimalBytes(0));
            ("Pinned", Some(format!("{} {} ({size})", plain(count), reason.escape_debug())))
        });
        let rows = [
            ("Mode", self.text("/mode")),
            ("Machine", self.text("/machine")),
            ("Build id", self.text("/build_id")),
            ("Original build id", self.text("/original_build_id")),
            ("Seed", self.text("/seed")),
            ("Counters", count("/counters")),
            ("Code", list(&code)),
            ("Functions", list(&functions)),
        ];
        labelled(rows.into_iter().chain(pins))
    }

    fn profile(&self) -> Vec<String> {
        let fit = || {
            let [exact, inferred, lost] = ["exact", "inferred", "lost"].map(|key| self.share(&format!("/stale/{key}")));
            Some(format!("{} exact, {} inferred, {} lost", exact?, inferred?, lost?))
        };
        let unmatched = self.0["stale"]["unmatched"].as_array().into_iter().flatten().map(Facts).map(|function| {
            let figures = function.text("/name").zip(function.share("/weight"));
            ("Not found", figures.map(|(name, share)| format!("{name} ({share})")))
        });
        let rows = [
            ("Profile", self.text("/profile/origin")),
            ("Coverage", self.share("/coverage").map(|share| format!("{share} runs in the new layout"))),
            ("Fit to this build", fit()),
        ];
        labelled(rows.into_iter().chain(unmatched))
    }

    fn comparison(&self) -> Vec<String> {
        let row = |label: &str, [before, after, change]: [String; 3]| {
            format!("{label:<20} {before:>17} {after:>17} {change:>7}")
        };
        let rows = COMPARED.into_iter().filter_map(|(key, label)| {
            let (before, after) = (self.count(&format!("{key}/before"))?, self.count(&format!("{key}/after"))?);
            let change = (after.0 as f64 - before.0 as f64) / before.0.max(1) as f64 * 100.0;
            Some(row(label, [before.to_string(), after.to_string(), format!("{change:+.0}%")]))
        });
        let mut rows: Vec<_> = rows.collect();
        if !rows.is_empty() {
            rows.insert(0, row("Under the profile", ["before", "after", "change"].map(String::from)));
        }
        rows
    }

    fn compiler_stats(&self) -> Vec<String> {
        let row = |(key, value): (&String, _)| ("Compiler", Some(format!("{} {}", key.escape_debug(), plain(value))));
        labelled(self.entries("/compiler_stats").map(row))
    }
}

/// Text from a file must not reach a terminal as control characters.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.escape_debug().to_string())
}

fn labelled<'a>(rows: impl Iterator<Item = (&'a str, Option<String>)>) -> Vec<String> {
    rows.filter_map(|(label, text)| Some(format!("{label:<20} {}", text?))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_original_has_only_its_identity() {
        let facts = json!({ "mode": "original", "machine": "x86-64", "build_id": null });
        assert_eq!(summary(&facts), "Mode                 original\nMachine              x86-64");
    }

    #[test]
    fn an_output_shows_its_pins_and_changes() {
        let text = summary(&json!({
            "functions": { "found": 2590, "moved": 754, "shared": 5, "unproved": 0, "pinned": { "go": 2 } },
            "bytes": { "pinned": { "go": 178 } },
            "pages": { "before": 200, "after": 50 },
        }));
        let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        let expected = [
            "Functions 2,590 found, 754 copied, 5 folded",
            "Pinned 2 go (178 B)",
            "",
            "Under the profile before after change",
            "Pages touched 200 50 -75%",
        ];
        assert_eq!(lines, expected);
    }

    #[test]
    fn a_name_cannot_steer_the_terminal() {
        let facts = json!({ "stale": { "unmatched": [{ "name": "f\u{1b}[2J\n", "weight": 0.25 }] } });
        assert_eq!(summary(&facts), r"Not found            f\u{1b}[2J\n (25.0%)");
    }
}
