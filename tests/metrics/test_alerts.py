"""Each alert against made-up series, in promtool."""

import subprocess

import yaml

from tests.metrics.prometheus import ALERTS, alert_rules
from tests.programs import require

GROUP = 'engine="a"'
HEALTHY = {
    ("num_groups_ready", ""): "1x40",
    ("group_state", f'{GROUP},state="unhealthy"'): "0x40",
    ("incidents_total", f'{GROUP},kind="died"'): "9x20 10x20",
    ("num_ranks", GROUP): "2x40",
    ("num_ranks_wanted", GROUP): "2x40",
    ("controllers_lost_total", GROUP): "1x40",
    ("responses_total", f'{GROUP},status="200"'): "0+1000x40",
    ("responses_total", f'{GROUP},status="503"'): "0+1x40",
    ("admission_rejections_total", GROUP): "5x40",
    ("time_to_first_token_seconds_bucket", f'{GROUP},le="10.0"'): "0+99x40",
    ("time_to_first_token_seconds_bucket", f'{GROUP},le="20.0"'): "0+100x40",
    ("time_to_first_token_seconds_bucket", f'{GROUP},le="+Inf"'): "0+100x40",
    ("num_preemptions_total", GROUP): "0+4x40",
}
"""One value a minute. Failures that are old or rare must not alert."""
TROUBLES = [
    ("LockstepNotScraped", "num_groups_ready", "", "1x20 stale"),
    ("LockstepNoGroupReady", "num_groups_ready", "", "1x20 0x20"),
    ("LockstepGroupUnhealthy", "group_state", f'{GROUP},state="unhealthy"', "0x20 1x20"),
    ("LockstepGroupKeepsFailing", "incidents_total", f'{GROUP},kind="died"', "0x20 4x20"),
    ("LockstepGroupShrunk", "num_ranks", GROUP, "2x10 1x30"),
    ("LockstepControllerLost", "controllers_lost_total", GROUP, "1x30 2x10"),
    ("LockstepControllerLost", "controllers_lost_total", 'engine="new"', "_x30 1x10"),
    ("LockstepRequestsFailing", "responses_total", f'{GROUP},status="503"', "0+50x40"),
    ("LockstepOverloaded", "admission_rejections_total", GROUP, "0+1x40"),
    ("LockstepSlowFirstToken", "time_to_first_token_seconds_bucket", f'{GROUP},le="10.0"', "0+80x40"),
    ("LockstepKvCacheFull", "num_preemptions_total", GROUP, "0+30x40"),
]


def scenario(series, alerts):
    """Two ingresses report `series`, and after 40 minutes each of `alerts`, and no other, fires once."""
    inputs = [
        {"series": f'lockstep:{name}{{model_name="m",instance="{instance}",{labels}}}', "values": values}
        for (name, labels), values in series.items()
        for instance in "12"
    ]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
    }
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_trouble_and_none_for_a_healthy_server(tmp_path):
    troubled = [scenario(HEALTHY | {(name, labels): values}, [alert]) for alert, name, labels, values in TROUBLES]
    plan = tmp_path / "plan.yaml"
    plan.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [scenario(HEALTHY, []), *troubled]}))
    for arguments in (["check", "rules", ALERTS], ["test", "rules", plan]):
        run = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr


def test_every_alert_is_tried_and_says_what_to_do():
    assert {rule["alert"] for rule in alert_rules() if rule["annotations"]["action"]} == {one[0] for one in TROUBLES}
