//! Headless Chromium, driven through its debugging protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::kit::{require, scratch};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --remote-debugging-pipe";

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    /// Whatever the page threw or logged.
    pub complaints: Vec<Value>,
    /// The addresses that it asked for, other than `data:` ones.
    pub requests: Vec<String>,
}

impl Browser {
    pub fn open(page: &Path) -> Self {
        let mut command = Command::new("sh");
        // It reads descriptor 3 and writes descriptor 4. The time limit ends any read that would hang.
        command.args(["-c", r#"exec timeout 180 "$@" 3<&0 4>&1 >/dev/null 2>&1"#, "sh"]).arg(require("chromium"));
        command.args(FLAGS.split(' ')).arg(format!("--user-data-dir={}", scratch("browser").display()));
        let is_root = scratch("").metadata().unwrap().uid() == 0;
        command.args(is_root.then_some("--no-sandbox")).arg("about:blank").process_group(0);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, replies, session: None, complaints: Vec::new(), requests: Vec::new() };

        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attached =
            browser.call("Target.attachToTarget", json!({ "targetId": target["targetId"], "flatten": true }));
        browser.session = Some(attached["sessionId"].clone());
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
        browser
    }

    /// The text of each element that `selector` matches, once there is one.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let script =
            format!("[...document.querySelectorAll({})].map((element) => element.textContent)", json!(selector));
        loop {
            let texts: Vec<String> = serde_json::from_value(self.evaluate(&script)).unwrap_or_default();
            assert!(self.complaints.is_empty(), "{:#?}", self.complaints);
            if !texts.is_empty() {
                return texts;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    pub fn click(&mut self, selector: &str) {
        self.evaluate(&format!("document.querySelector({}).click()", json!(selector)));
    }

    /// Replaces the text of an input.
    pub fn type_into(&mut self, selector: &str, text: &str) {
        self.evaluate(&format!(
            "{{ const input = document.querySelector({}); input.focus(); input.select() }}",
            json!(selector)
        ));
        self.call("Input.insertText", json!({ "text": text }));
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        let reply = self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }));
        assert!(reply["exceptionDetails"].is_null(), "{script}: {reply:#}");
        reply["result"]["value"].clone()
    }

    fn send(&mut self, method: &str, params: Value) -> std::io::Result<()> {
        let mut request = json!({ "id": 1, "method": method, "params": params });
        self.session.iter().for_each(|session| request["sessionId"] = session.clone());
        write!(self.process.stdin.as_ref().unwrap(), "{request}\0")
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            assert!(bytes.pop().is_some(), "Chromium ended during {method}");
            let message: Value = serde_json::from_slice(&bytes).unwrap();
            match message["method"].as_str() {
                None => return message["result"].clone(),
                Some("Runtime.exceptionThrown" | "Runtime.consoleAPICalled" | "Log.entryAdded") => {
                    self.complaints.push(message)
                }
                Some("Network.requestWillBeSent") => {
                    let url = message["params"]["request"]["url"].as_str().filter(|url| !url.starts_with("data:"));
                    self.requests.extend(url.map(String::from));
                }
                Some(_) => {}
            }
        }
    }
}

impl Drop for Browser {
    /// The pipe ends only when the last of its processes has, and with it their writing to the test's folder.
    fn drop(&mut self) {
        self.session = None;
        _ = self.send("Browser.close", json!({}));
        _ = std::io::copy(&mut self.replies, &mut std::io::sink());
        _ = self.process.wait();
    }
}
