"""Each test has a process of its own, as logging is set up for a whole process."""

import io
import json
import re
import subprocess
import sys
from datetime import datetime, timedelta

from lockstep.workers.logs import JsonLines

START = (
    "import logging, sys; from lockstep.workers.logs import configure_logging; log = logging.getLogger('lockstep.a')\n"
)


def output_of(code):
    return subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True).stderr.splitlines()


def test_a_text_line_has_a_date_and_a_level_and_lower_levels_are_left_out():
    (line,) = output_of("configure_logging(); configure_logging('warning'); log.info('no'); log.warning('yes')")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d WARNING yes", line)


def test_in_json_every_line_is_one_object_whoever_printed_it():
    code = r"""
configure_logging('debug', 'json')
log.debug('two\nlines \udc80', extra={'fields': {'status': 200}})
logging.getLogger('library').warning('from a library')
print('{"time": "then", "message": "from a rank"}', file=sys.stderr)
print('\r 0%\r50%\r100%', file=sys.stderr)
1 / 0
"""
    own, library, rank, bar, bug = map(json.loads, output_of(code))
    assert (
        own.items() >= {"level": "debug", "logger": "lockstep.a", "message": "two\nlines \udc80", "status": 200}.items()
    )
    assert datetime.fromisoformat(own["time"]).utcoffset() == timedelta(0)
    assert (library["message"], library["logger"], bar["message"]) == ("from a library", "output", "100%")
    assert rank == {"time": "then", "message": "from a rank"}
    assert (bug["level"], bug["exception"].splitlines()[-1]) == ("critical", "ZeroDivisionError: division by zero")


def test_a_line_that_ray_has_cut_in_two_is_still_json():
    halves, out = ['{"time": "now", "message": "st', 'atus=200"}'], io.StringIO()
    JsonLines(out).write("\n".join(halves) + "\n")
    assert [json.loads(line)["message"] for line in out.getvalue().splitlines()] == halves
