from specfleet_cli.cluster.agent.environment import host_environment
from specfleet_cli.cluster.paths import ClusterPaths


def test_a_pod_inherits_the_hosts_hub_settings_and_none_for_aws(tmp_path, monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_ENDPOINT_URL", "AWS_CA_BUNDLE", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
    inherited = host_environment(ClusterPaths(tmp_path))
    assert inherited["HF_HUB_OFFLINE"] == "1"
    assert not [name for name in inherited if name.startswith("AWS_")]
