"""Headless Chromium with one tab, driven over its DevTools pipe. It can reach only 127.0.0.1."""

import fcntl
import json
import os
import subprocess

from client import eventually

# Chromium reads commands from the first of these descriptors, and answers on the second.
PIPES = (3, 4)
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    # Its sandbox does not start as root, nor in most containers. It loads only our own page.
    "--no-sandbox",
    "--disable-gpu",
    "--hide-scrollbars",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, folder):
        (their_read, our_write), (our_read, their_write) = os.pipe(), os.pipe()

        def place_pipes():
            clear = [
                fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (their_read, their_write)
            ]
            for end, place in zip(clear, PIPES, strict=True):
                os.dup2(end, place)

        with (folder / "chromium.log").open("wb") as log:
            self.process = subprocess.Popen(
                ["chromium", *FLAGS, f"--user-data-dir={folder / 'profile'}"],
                stdout=log,
                stderr=log,
                close_fds=False,
                preexec_fn=place_pipes,
            )
        os.close(their_read)
        os.close(their_write)
        self.commands, self.answers = os.fdopen(our_write, "wb"), our_read
        self.unread, self.sent, self.events, self.session = b"", 0, [], {}
        self.tab = None

    def call(self, method, **params):
        self.sent += 1
        command = {"id": self.sent, "method": method, "params": params, **self.session}
        self.commands.write(json.dumps(command).encode() + b"\0")
        self.commands.flush()
        while (message := self._receive()).get("id") != self.sent:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            chunk = os.read(self.answers, 1 << 20)
            assert chunk, "Chromium has ended"
            self.unread += chunk
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, width=1280, height=800):
        """Takes a new tab, since a page that is being left goes on polling and reporting errors."""
        self.session, last = {}, self.tab
        self.tab = self.call("Target.createTarget", url="about:blank")
        if last:
            self.call("Target.closeTarget", **last)
        self.session = self.call("Target.attachToTarget", flatten=True, **self.tab)
        for domain in "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.call("Page.navigate", url=url)

    def evaluate(self, expression):
        outcome = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def texts(self, selector):
        """What a reader sees of each element that matches, with single spaces between words."""
        found = (
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.innerText ?? '')"
        )
        return [" ".join(text.split()) for text in self.evaluate(found)]

    def wait_for(self, selector, words=""):
        return eventually(lambda: [text for text in self.texts(selector) if words in text], 90)

    def _reported(self, method):
        wanted = {"method": method, **self.session}.items()
        return [event["params"] for event in self.events if wanted <= event.items()]

    def requests(self):
        """The method and address of everything that the page has asked for."""
        sent = [each["request"] for each in self._reported("Network.requestWillBeSent")]
        return {(request["method"], request["url"]) for request in sent}

    def errors(self):
        """Exceptions, failed loads and whatever the content security policy refused."""
        logged = [each["entry"] for each in self._reported("Log.entryAdded")]
        thrown = self._reported("Runtime.exceptionThrown")
        return thrown + [entry for entry in logged if entry["level"] == "error"]

    def close(self):
        """Chromium ends when its pipe does."""
        self.commands.close()
        os.close(self.answers)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
