"""A batch's two files."""

import json

COMPLETIONS = "/v1/completions"


def line(name, **body):
    request = {"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": {"prompt": name} | body}
    return json.dumps(request, ensure_ascii=False)


def shout(body):
    return 200, {"id": "cmpl-1", "choices": [{"text": body["prompt"].upper()}], "usage": {"completion_tokens": 1}}


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    @property
    def flags(self):
        return ["-i", self.input, "-o", self.output]

    def write(self, *lines):
        self.input.write_text("".join(f"{each}\n" for each in lines), "utf-8", "surrogateescape")

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def rows(self):
        """In the order of the input."""
        rows = [json.loads(each) for each in self.output.read_text().splitlines() if each]
        return sorted(rows, key=lambda row: int(row["id"].split("_")[2]))

    def texts(self):
        return [row["response"]["body"]["choices"][0]["text"] for row in self.rows()]
