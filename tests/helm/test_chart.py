import json
import re

import pytest
import yaml

from lockstep.cluster.ingress.grpc import SERVICER_FUNCTIONS
from lockstep.deploy.commands.cli import parse_settings
from lockstep.deploy.config.settings import Settings, field_of, make_settings
from tests.helm.rendering import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    NAME,
    ROOT,
    RefusedError,
    container,
    environment,
    helm,
    of_kind,
    only,
    pods,
    render,
    secret_entries,
    serve_config,
)

DEPLOYMENT = {"mode": "deployment"}
MODES = pytest.mark.parametrize("mode", [{}, DEPLOYMENT], ids=["rayService", "deployment"])


def cluster(objects):
    return only(objects, "RayService")["spec"]["rayClusterConfig"]


def servers(objects):
    return [pod for role, pod in pods(objects).items() if role != "test"]


def selected(objects, selector):
    wanted = selector["matchLabels"].items()
    return {role for role, pod in pods(objects).items() if wanted <= pod["metadata"]["labels"].items()}


def settings_of(objects):
    """Read the settings as the builder or the command would."""
    if of_kind(objects, "RayService"):
        (application,) = serve_config(objects)["applications"]
        return make_settings({field_of(name): value for name, value in application["args"].items()})
    program, *arguments = container(pods(objects)["server"])["args"]
    assert program == "lockstep"
    return parse_settings([argument.replace("$$", "$") for argument in arguments])


@pytest.mark.parametrize(
    "layers", [[], [EVERYTHING], *([name] for name in EXAMPLES)], ids=["defaults", "all", *EXAMPLES]
)
def test_lint_passes_and_the_server_takes_the_settings(layers):
    assert "0 chart(s) failed" in helm(["lint", "--strict", CHART], *layers)
    assert settings_of(render(*layers)).device in ("cpu", "cuda")


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_the_serve_config_passes_rays_schema():
    from ray.serve.schema import ServeDeploySchema

    for layer in ["cpu", "70b-4bit", "two-nodes", "deepseek-v3", EVERYTHING]:
        objects = render(layer)
        config = serve_config(objects)
        parsed = ServeDeploySchema.model_validate(config)
        # The schema ignores keys that it does not know.
        assert parsed.model_dump(mode="json", exclude_unset=True) == config
        assert parsed.applications[0].import_path == "lockstep.deploy.app:build"
        for pod in servers(objects):
            assert {"name": "serve", "containerPort": parsed.http_options.port} in container(pod)["ports"]


@MODES
def test_settings_of_every_type_reach_the_server_unchanged(mode):
    given = {
        "model": "/models/a b",
        "revision": "0123",
        "served-model-name": ["no", "-x"],
        "chat-template": '{{ messages }}\n# $(HOME) $$ "é": <b>\n',
        "kv-cache-memory-bytes": 2**34,
        "gpu-memory-utilization": 0.85,
        "enable-prefix-caching": False,
        "enforce-eager": True,
        "seed": 0,
        "tokenizer": None,
        "quantization": "int4",
        "allowed-origins": ["https://a.example", "https://b.example"],
    }
    speculation = {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}}
    adapters = {"enable-lora": True, "lora-modules": ["a=/x", {"name": "b", "path": "org/y"}]}
    settings = settings_of(render(mode | {"settings": given | speculation | adapters}))
    assert [(module.name, module.path) for module in settings.lora_modules] == [("a", "/x"), ("b", "org/y")]
    assert settings.speculative_config.num_speculative_tokens == 3
    assert {name: getattr(settings, field_of(name)) for name in given} == given


def test_a_deployment_listens_on_the_port_of_its_service():
    objects = render(EVERYTHING, DEPLOYMENT)
    settings, service = settings_of(objects), only(objects, "Service")["spec"]
    assert (settings.host, settings.port) == ("0.0.0.0", 8100)
    assert container(pods(objects)["server"])["ports"] == [{"name": "http", "containerPort": 8100}]
    assert [(port["port"], port["targetPort"]) for port in service["ports"]] == [(8100, "http")]
    assert selected(objects, {"matchLabels": service["selector"]}) == {"server"}


@pytest.mark.parametrize(
    ("ranks", "groups", "per_node", "hosts", "gpus"),
    [(1, 1, 8, 1, 1), (4, 3, 8, 1, 4), (8, 1, 8, 1, 8), (16, 2, 8, 2, 8), (6, 1, 4, 2, 3), (7, 1, 4, 2, 4)],
)
def test_gpus_a_pod_and_hosts_a_group_follow_from_the_rank_count(ranks, groups, per_node, hosts, gpus):
    settings = {"device": "cuda", "tensor-parallel-size": ranks, "data-parallel-size": groups}
    objects = render({"settings": settings, "maxRanksPerPod": per_node})
    assert len({workers["groupName"] for workers in cluster(objects)["workerGroupSpecs"]}) == groups
    for workers in cluster(objects)["workerGroupSpecs"]:
        assert workers["replicas"] == workers["minReplicas"] == workers["maxReplicas"]
        assert workers["replicas"] * workers["numOfHosts"] == hosts
        assert container(workers["template"])["resources"]["limits"] == {"nvidia.com/gpu": gpus}
        assert workers["rayStartParams"]["num-gpus"] == str(gpus)
    assert "limits" not in container(pods(objects)["head"])["resources"]
    assert "enableInTreeAutoscaling" not in cluster(objects)


@pytest.mark.parametrize(
    ("ranks", "stages", "per_node", "hosts", "gpus"),
    [(8, 2, 8, 2, 8), (3, 4, 4, 4, 3), (2, 5, 8, 2, 6), (1, 4, 8, 1, 4), (8, 2, 4, 4, 4)],
)
def test_a_pod_holds_whole_stages_if_it_can_hold_one(ranks, stages, per_node, hosts, gpus):
    settings = {"device": "cuda", "tensor-parallel-size": ranks, "pipeline-parallel-size": stages}
    (workers,) = cluster(render({"settings": settings, "maxRanksPerPod": per_node}))["workerGroupSpecs"]
    assert (workers["replicas"], workers["rayStartParams"]["num-gpus"]) == (hosts, str(gpus))
    assert container(workers["template"])["resources"]["limits"] == {"nvidia.com/gpu": gpus}


def test_cpu_ranks_get_a_ray_cpu_for_each_thread_and_none_is_on_the_head():
    objects = render({"settings": {"tensor-parallel-size": 2, "threads-per-rank": 3}})
    (workers,) = cluster(objects)["workerGroupSpecs"]
    assert (workers["rayStartParams"]["num-cpus"], workers["rayStartParams"]["num-gpus"]) == ("6", "0")
    assert container(workers["template"])["resources"] == {"requests": {"cpu": 7, "memory": "4Gi"}}
    assert cluster(objects)["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"


def test_cpu_ranks_share_out_a_cpu_limit_and_never_the_whole_node():
    assert settings_of(render()).threads_per_rank == 1
    limited = render({"resources": {"limits": {"cpu": 1}}})
    assert settings_of(limited).threads_per_rank is None
    assert "cpu" not in container(pods(limited)["worker"])["resources"]["requests"]


def test_there_is_room_for_the_most_groups_that_serve_may_add():
    objects = render(EVERYTHING)
    groups = cluster(objects)["workerGroupSpecs"]
    assert [sum(each[count] for each in groups) for count in ("minReplicas", "replicas", "maxReplicas")] == [1, 1, 3]
    assert cluster(objects)["enableInTreeAutoscaling"]
    assert cluster(objects)["autoscalerOptions"]["securityContext"]["allowPrivilegeEscalation"] is False
    assert [role for role, pod in pods(objects).items() if pod["spec"]["automountServiceAccountToken"]] == ["head"]
    assert container(pods(render(EVERYTHING, DEPLOYMENT))["server"])["resources"]["limits"] == {"nvidia.com/gpu": 6}


@MODES
def test_secrets_are_only_in_the_secret_and_reach_every_pod(mode):
    objects = render(EVERYTHING, mode)
    assert not re.search("the-(api-key|hub-token|ray-token)", json.dumps(objects))
    expected = {"HF_TOKEN": b"the-hub-token", "RAY_AUTH_TOKEN": b"the-ray-token"}
    for pod in servers(objects):
        for name, value in expected.items():
            reference = environment(pod)[name]
            assert secret_entries(objects)[reference["name"]][reference["key"]] == value
    assert list(environment(pods(objects)["test"])) == ["LOCKSTEP_API_KEY_FILE"]


def test_ray_always_has_a_token_under_the_key_that_kuberay_reads():
    assert cluster(render())["authOptions"] == {"mode": "token"}
    objects = render(EVERYTHING)
    assert cluster(objects)["authOptions"] == {"mode": "token", "secretName": NAME}
    assert "auth_token" in secret_entries(objects)[NAME]


def test_existing_secrets_are_named_and_none_is_made():
    secrets = {"hubToken": {"existingSecret": "hf", "existingSecretKey": "llm"}, "rayToken": {"existingSecret": "ray"}}
    objects = render({"secrets": secrets})
    assert not of_kind(objects, "Secret")
    assert environment(pods(objects)["head"])["HF_TOKEN"] == {"name": "hf", "key": "llm"}
    assert cluster(objects)["authOptions"]["secretName"] == "ray"


@MODES
def test_pods_get_shared_memory_and_the_cache_and_no_service_links(mode):
    objects = render(mode | {"sharedMemory": {"size": "5Gi"}, "modelCache": {"createClaim": True}})
    claim = only(objects, "PersistentVolumeClaim")["metadata"]["name"]
    for pod in servers(objects):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container(pod)["volumeMounts"]}
        assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "5Gi"}
        assert mounted[environment(pod)["XDG_CACHE_HOME"]]["persistentVolumeClaim"] == {"claimName": claim}
        assert pod["spec"]["enableServiceLinks"] is False


def test_every_wait_outlasts_the_drain():
    slow = {"settings": {"shutdown-timeout": 900.5}}
    objects = render(slow)
    assert only(objects, "RayService")["spec"]["rayClusterDeletionDelaySeconds"] > 900.5
    for pod in servers(objects):
        node_drain = float(environment(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert pod["spec"]["terminationGracePeriodSeconds"] > node_drain > 900.5
    pod = pods(render(slow | DEPLOYMENT))["server"]
    _, pause = container(pod)["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["spec"]["terminationGracePeriodSeconds"] > int(pause) + 900.5


def test_no_probe_kills_a_slow_load():
    objects = render(DEPLOYMENT | {"settings": {"load-timeout": 7200}})
    server = container(pods(objects)["server"])
    assert server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"] > 7200
    assert only(objects, "Deployment")["spec"]["progressDeadlineSeconds"] > 7200
    paths = [server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/health", "/health", "/ready"]


@MODES
def test_common_labels_are_on_every_object_and_pod(mode):
    objects = render(EVERYTHING, mode)
    services = [each["spec"]["serveService"] for each in of_kind(objects, "RayService")]
    assert {each["metadata"]["labels"]["cost-centre"] for each in [*objects, *servers(objects), *services]} == {"42"}


@MODES
def test_init_containers_and_sidecars_join_every_server_pod_with_its_image_and_restrictions_by_default(mode):
    for pod in servers(render(EVERYTHING, mode)):
        (fetch,), (server, shipper) = pod["spec"]["initContainers"], pod["spec"]["containers"]
        assert (server["name"], fetch["command"]) == ("lockstep", ["sync-model"])
        assert (fetch["image"], shipper["image"]) == (server["image"], "registry.example.com/shipper:1")
        assert fetch["securityContext"] == shipper["securityContext"] == server["securityContext"]


def test_every_pod_runs_as_the_service_account_that_the_chart_makes():
    assert only(render(EVERYTHING), "ServiceAccount")["metadata"]["annotations"] == {"role": "reader"}
    with_token = render({"serviceAccount": {"create": True, "mountToken": True}})
    for objects, name in [(render(EVERYTHING), "models"), (with_token, NAME)]:
        assert only(objects, "ServiceAccount")["metadata"]["name"] == name
        assert {pod["spec"]["serviceAccountName"] for pod in pods(objects).values()} == {name}
    assert all(pod["spec"]["automountServiceAccountToken"] for pod in servers(with_token))
    assert not of_kind(render(), "ServiceAccount")


@pytest.mark.parametrize("example", ["70b-4bit", "two-nodes", "deepseek-v3"])
def test_the_large_examples_ask_the_default_class_only_for_a_disk_beside_the_ranks(example):
    objects = render(example)
    head, worker = (pods(objects)[role]["spec"]["volumes"][0] for role in ("head", "worker"))
    assert worker["ephemeral"]["volumeClaimTemplate"]["spec"]["accessModes"] == ["ReadWriteOnce"]
    assert head == {"name": "model-cache", "emptyDir": {}}
    assert not of_kind(objects, "PersistentVolumeClaim")


def test_an_update_in_place_does_not_wait_for_spare_room():
    in_place = {"rayService": {"upgradeStrategy": "None"}}
    assert not settings_of(render(in_place)).update_surge
    assert settings_of(render(in_place | {"settings": {"update-surge": True}})).update_surge


def test_suspending_removes_the_pods():
    assert only(render({"suspend": True}), "RayService")["spec"]["suspend"] is True
    assert only(render(DEPLOYMENT | {"suspend": True}), "Deployment")["spec"]["replicas"] == 0


def test_the_head_is_not_sent_to_the_gpu_nodes():
    head, worker = (pods(render(EVERYTHING))[role]["spec"] for role in ("head", "worker"))
    assert (head["nodeSelector"], worker["nodeSelector"]) == ({"pool": "system"}, {"pool": "gpu"})
    assert worker.keys() - head.keys() == {"affinity", "topologySpreadConstraints", "runtimeClassName"}
    assert head["imagePullSecrets"] == worker["imagePullSecrets"] == [{"name": "registry"}]


def test_a_users_variable_replaces_the_charts():
    variables = environment(pods(render({"env": [{"name": "XDG_CACHE_HOME", "value": "/models"}]}))["worker"])
    assert variables["XDG_CACHE_HOME"] == "/models"


@MODES
def test_the_ingress_and_the_test_call_the_service(mode):
    objects = render(EVERYTHING, mode)
    service = only(objects, "Service") if mode else only(objects, "RayService")["spec"]["serveService"]
    name, ingress = service["metadata"]["name"], only(objects, "Ingress")
    assert ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"] == {
        "name": name,
        "port": {"number": 8100},
    }
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    assert container(pods(objects)["test"])["args"][0] == f"http://{name}:8100"


def test_only_the_releases_own_pods_reach_the_collectives():
    objects = render(EVERYTHING)
    policy = only(objects, "NetworkPolicy")["spec"]
    clients, own, operator = policy["ingress"]
    assert selected(objects, policy["podSelector"]) == {"head", "worker"}
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    assert clients["ports"] == [{"port": 8100}]
    assert selected(objects, clients["from"][-1]["podSelector"]) == {"test"}
    assert operator["ports"] == [{"port": 8265}, {"port": 8100}]
    assert only(render(DEPLOYMENT), "NetworkPolicy")["spec"]["ingress"] == [{"ports": [{"port": 8000}]}]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (["two-nodes"], {"head": 1, "worker": 2}),
        (["two-nodes", {"podDisruptionBudget": {"minAvailable": 0}}], {"head": 1, "worker": 0}),
        ([EVERYTHING, DEPLOYMENT], {"server": 1}),
        ([EVERYTHING, DEPLOYMENT | {"deployment": {"replicas": 3}}], {"server": 2}),
    ],
)
def test_disruption_budgets_count_each_role_apart(layers, expected):
    objects = render(*layers)
    budgets = [budget["spec"] for budget in of_kind(objects, "PodDisruptionBudget")]
    assert {role: each["minAvailable"] for each in budgets for role in selected(objects, each["selector"])} == expected


@MODES
def test_one_pod_of_each_ray_cluster_is_scraped_with_the_key(mode):
    objects = render(EVERYTHING, mode)
    monitor = only(objects, "PodMonitor")["spec"]
    (role,), (endpoint,) = selected(objects, monitor["selector"]), monitor["podMetricsEndpoints"]
    assert role == ("server" if mode else "head")
    assert {"name": endpoint["port"], "containerPort": 8100} in container(pods(objects)[role])["ports"]
    reference = endpoint["authorization"]["credentials"]
    assert secret_entries(objects)[reference["name"]][reference["key"]] == b"the-api-key"


def test_public_metrics_are_scraped_without_the_key():
    monitor = only(render(EVERYTHING, {"settings": {"public-metrics": True}}), "PodMonitor")
    assert "authorization" not in monitor["spec"]["podMetricsEndpoints"][0]


def test_a_rayservice_gives_serve_the_grpc_service_and_kuberay_its_port():
    objects = render({"grpc": {"enabled": True}})
    assert serve_config(objects)["grpc_options"] == {"port": 9000, "grpc_servicer_functions": SERVICER_FUNCTIONS}
    assert {"name": "serve-grpc", "containerPort": 9000} in container(pods(objects)["head"])["ports"]
    assert "grpc_options" not in serve_config(render())


def test_a_deployment_has_a_second_service_for_grpc():
    objects = render({"grpc": {"enabled": True}} | DEPLOYMENT)
    ports = {each["metadata"]["name"]: each["spec"]["ports"][0]["port"] for each in of_kind(objects, "Service")}
    assert ports == {NAME: 8000, f"{NAME}-grpc": 9000}
    assert parse_settings(container(pods(objects)["server"])["args"][1:]).grpc_port == 9000


def test_the_notes_warn_of_an_open_server_and_never_show_the_key():
    def notes(*layers):
        return helm(["install", "llm", CHART, "--dry-run=client"], *layers).partition("NOTES:")[2]

    assert "secrets.apiKey is not set" in notes()
    assert "default storage class for ReadWriteMany" in notes({"modelCache": {"createClaim": True}})
    assert f"get secret {NAME}" in notes(EVERYTHING)
    assert not re.search("WARNING|the-api-key", notes(EVERYTHING))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"replicas": 2}, "replicas"),
        ({"mode": "statefulSet"}, "mode"),
        ({"image": {"repository": ""}}, "repository"),
        ({"sharedMemory": {"size": "2 GB"}}, "size"),
        ({"settings": {"device": "auto"}}, "device"),
        ({"settings": {"tensor-parallel-size": "auto"}}, "tensor-parallel-size"),
        ({"settings": {"tensor-parallel-size": 0}}, "tensor-parallel-size"),
        ({"settings": {"api_key": "a"}}, "api_key"),
        ({"settings": {"api-key": "a"}}, "set secrets.apiKey"),
        ({"settings": {"port": 8001}}, "set service.port"),
        ({"settings": {"data-parallel-size": 3, "max-data-parallel-size": 2}}, "is 2, below data-parallel-size"),
        ({"secrets": {"apiKey": {"value": "a", "existingSecret": "b"}}}, "secrets.apiKey has both"),
        ({"secrets": {"apiKey": {"value": 123}}}, "apiKey"),
        ({"secrets": {"apiKeys": {"values": {"a b": "c"}}}}, "a b"),
        ({"secrets": {"apiKeys": {"values": {"bob": " "}}}}, "values.bob is blank"),
        ({"secrets": {"apiKey": {"value": "a"}, "apiKeys": {"values": {"default": "b"}}}}, "named default"),
        ({"secrets": {"apiKeys": {"existingSecret": "a"}, "hubToken": {"existingSecret": "a"}}}, "use two Secrets"),
        ({"secrets": {"apiKeys": {"existingSecret": "a"}}, "podMonitor": {"enabled": True}}, "name its entry"),
        ({"secrets": {"apiKeys": {"existingSecret": "a"}}, "env": [{"name": "LOCKSTEP_API_KEY"}]}, "would replace"),
        ({"commonLabels": {"app.kubernetes.io/name": "a"}}, "the chart sets it"),
        ({"sidecars": [{"name": "lockstep"}]}, "cannot name a container lockstep"),
        ({"modelCache": {"createClaim": True, "existingClaim": "a"}}, "modelCache has both"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "GPUs follow from"),
        ({"grpc": {"enabled": True, "port": 8000}}, "are both 8000"),
        ({"grpc": {"enabled": True, "port": 50051}}, "grpc.port is 50051, but Ray uses"),
        ({"settings": {"ssl-certfile": "/tls/a.pem"}}, "set ingress.tls"),
        ({"ingress": {"enabled": True}}, "ingress.hosts is empty"),
        ({"service": {"port": 8080}}, "Ray uses"),
        ({"fullnameOverride": "70b"}, "starts with a letter"),
        ({"podLabels": {"app.kubernetes.io/name": "a"}}, "KubeRay finds the head"),
        ({"rayService": {"gcsFaultToleranceOptions": {"externalStorageNamespace": "a"}}}, "share their state"),
        (DEPLOYMENT | {"rayService": {"gcsFaultToleranceOptions": {"redisAddress": "a"}}}, "needs mode rayService"),
        (DEPLOYMENT | {"settings": {"tensor-parallel-size": 16}}, "16 ranks, but maxRanksPerPod is 8"),
        (DEPLOYMENT | {"settings": {"tensor-parallel-size": 3, "pipeline-parallel-size": 3}}, "hold 9 ranks"),
        ({"settings": {"pipeline-parallel-size": 0}}, "pipeline-parallel-size"),
        (DEPLOYMENT | {"deployment": {"maxSurge": 0}}, "both 0"),
    ],
)
def test_bad_values_are_refused_with_the_reason(values, reason):
    with pytest.raises(RefusedError, match=re.escape(reason)):
        render(values)


def test_every_setting_that_the_chart_reads_exists():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(map(field_of, schema["properties"]["settings"]["properties"])) <= {*Settings.model_fields, "models"}


def test_the_manual_names_every_value_and_example():
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert [name for name in [*values, *EXAMPLES] if not re.search(f"`{name}[`.]", manual)] == []
