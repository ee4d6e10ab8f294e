"""A client's connections across a fork, and while a name server does not answer."""

import subprocess
import sys

import gradshard as gs
import pytest


def test_worker_rejoins_while_child_of_killed_predecessor_lives(service):
    source = f"""
import os, sys, gradshard as gs
cluster = gs.Cluster.connect({service})
cluster.step()
if os.fork() == 0:
    print("forked", flush=True)
    sys.stdin.read()
os._exit(1)
"""
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"forked\n"
        worker.wait()
        with gs.Cluster.connect(service) as cluster:
            assert cluster.steps == 1


def test_connect_times_out_and_process_exits_while_name_server_is_silent(tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    if subprocess.run([*unshare, "ip", "link", "set", "lo", "up"]).returncode != 0:
        pytest.skip("network namespaces cannot be created")
    resolver_config = tmp_path / "resolv.conf"
    resolver_config.write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    source = f"""
import socket, subprocess, gradshard as gs
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
subprocess.run(["mount", "--bind", "{resolver_config}", "/etc/resolv.conf"], check=True)
name_server = socket.socket(type=socket.SOCK_DGRAM)
name_server.bind(("127.0.0.1", 53))
try:
    gs.Cluster.connect(["shard.invalid:7070"], timeout=1)
except gs.PeerError as error:
    print(error, name_server.recv(512))
"""
    command = [*unshare, sys.executable, "-c", source]
    output = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    assert "waited 1 s for shard 0 at shard.invalid:7070" in output
