"""What tests of HTML reports share."""

import html
import re
from html.parser import HTMLParser

HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="a"> &amp; \x1b[31m'


def shown_text(markup):
    """The text of some HTML on one line, without what is folded away."""
    shown = re.sub(r'(?s)<details class="fold">.*?</details>', " ", markup)
    joined = re.sub(r"</?(?:del|ins|mark)>", "", shown)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", joined)).split())


class Page(HTMLParser):
    """Each element as its tag, its attributes and its own text."""

    def __init__(self, text):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(text)
        assert self.open == []

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "text": "", **dict(attrs)})
        if tag not in ("meta", "input"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        if self.open:
            self.open[-1]["text"] += data

    def all(self, tag, part="text"):
        return [each[part] for each in self.elements if each["tag"] == tag and part in each]
