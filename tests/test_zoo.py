import hashlib
import http.server
import socket
import threading
from functools import partial
from pathlib import Path

import pooch
import pytest
import requests
import torch
from support import PUBLISHED, ROOT, dueling_state, episodes_in, nature_convs
from torch import nn

import robustbench_rl as rb
from robustbench_rl.specs.cards import Card, Download, read_card, write_card, zoo_cards

BUNDLED = [name for name, path in zoo_cards().items() if not read_card(path).download]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model_state_dict": state, "epoch": 3},
        lambda state: {f"features.{k}": v for k, v in state.items()},
    ],
)
def test_the_dueling_importer(wrap):
    (state, forward), obs = dueling_state(6), torch.rand(3, 1, 84, 84)
    torch.save(wrap(state), "heist.pt")
    model = rb.load_model("heist.pt", env="BankHeistNoFrameskip-v4")
    torch.testing.assert_close(model.policy.scores(obs, None), forward(obs))
    assert (model.name, model.env.preprocessing) == ("heist", "bcl")


def test_the_v1_importer():
    net, obs = nn.Module(), torch.rand(3, 1, 80, 80)
    net.model = nn.Sequential(*nature_convs(), nn.Flatten(), nn.Linear(2304, 512), nn.ReLU(), nn.Linear(512, 18))
    torch.save(net.state_dict(), "runner.pt")
    model = rb.load_model("runner.pt", env="RoadRunnerNoFrameskip-v4")
    torch.testing.assert_close(model.policy.scores(obs, None), net.model(obs))
    assert rb.evaluate(model, attack="fgsm", eps=5, episodes=1, max_steps=3, workers=1)["episodes"].tolist() == [
        1,
        1,
        1,
    ]


def test_the_authors_atari_command_line(cli):
    torch.save(dueling_state(4)[0], "pong.pt")
    flags = "--pgd --fgsm --RI_FGSM --RI_FGSM_Multi --RI_FGSM_Multi_T --eps 25 --nominal --num-episodes 1 --gpu-id -1"
    cli(f"evaluate --env PongNoFrameskip-v4 --load-path pong.pt {flags} --max-steps 1 --workers 1")
    assert set(episodes_in("results/latest")["attack"]) == {
        "none",
        "pgd",
        "fgsm",
        "ri-fgsm",
        "ri-fgsm-multi",
        "ri-fgsm-multi-t",
    }


def test_own_policy_and_attack_files_reach_the_workers(cli):
    Path("code").mkdir()
    Path("code/sizes.py").write_text("PIXELS = 576\n")
    Path("code/mine.py").write_text(
        "import torch, sizes, robustbench_rl as rb\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, obs):\n"
        "        print('a stray print')\n"
        "        return super().forward(obs.view(-1, sizes.PIXELS))\n"
        "def policy(): return Net(sizes.PIXELS, 3)\n"
        "class Darken(rb.Attack):\n"
        "    def perturb(self, victim, obs, eps, rng): return obs - eps\n"
    )
    own = "--model code/mine.py:policy --attack code/mine.py:Darken"
    for workers in (1, 2):
        cli(f"evaluate {own} --env Catch --eps 30 --workers {workers} --out {workers}")
    assert episodes_in("1").equals(episodes_in("2"))
    assert set(episodes_in("1")["attack"]) == {"none", "mine:Darken"}


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_model_loads_and_says_how_it_was_made(name):
    model = rb.load_model(name)
    assert model.history[0].command.startswith("robustbench-rl train")
    assert not any("/" in step.command.replace("--env ALE/", "") for step in model.history)  # no path


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_card_pins_its_file(name, published):
    card = read_card(zoo_cards()[name])
    assert card.sha256 == hashlib.sha256((published / f"{PUBLISHED[name]}.pt").read_bytes()).hexdigest()
    assert f"/{card.download.commit}/" in card.download.url


def test_models_lists_and_shows(cli):
    listed = cli("models").out
    assert all(name in listed for name in [*PUBLISHED, *BUNDLED])
    assert "jumper" not in cli("models catch-*").out
    assert "sha256" in cli("models catch-dqn").out


def test_globs_and_the_default_set(cli):
    cli("evaluate --model catch-dqn* --attack none --episodes 1 --workers 1 --out glob")
    assert set(episodes_in("glob")["model"]) == {name for name in BUNDLED if name.startswith("catch-dqn")}
    cli("evaluate --attack none --episodes 1 --max-steps 1 --workers 1 --out all")
    in_other_units = {"hopper-ppo-bcl", "hopper-ppo-curriculum", "cartpole-smooth"}
    assert set(episodes_in("all")["model"]) == set(BUNDLED) - in_other_units


def test_weights_that_do_not_match_their_card_are_refused():
    source = zoo_cards()["catch-dqn"]
    Path("copy.toml").write_bytes(source.read_bytes())
    Path("copy.safetensors").write_bytes(source.with_suffix(".safetensors").read_bytes()[:-4])
    with pytest.raises(rb.UsageError, match="cut off or changed"):
        rb.load_model("copy.toml")


@pytest.fixture
def server(monkeypatch):
    """Serves the folder `site` on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("site").mkdir()
    torch.save(dueling_state(4)[0], "site/pong.pt")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=Path("site").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield httpd.server_port
        httpd.shutdown()


def publish(port, name="pong.pt"):
    model = rb.load_model("site/pong.pt", env="Pong")
    download = Download(
        url=f"http://127.0.0.1:{port}/{name}", commit="abc", licence="MIT", credit="test", file="pong.pt"
    )
    architecture = model.policy.module.architecture
    write_card(
        Path("card.toml"),
        Card(agent="dqn", sha256=model.sha256, env=model.env, architecture=architecture, download=download),
    )
    return model


def test_a_download_is_cached_and_a_damaged_cache_is_mended(server):
    expected = publish(server).sha256
    assert rb.load_model("card.toml").sha256 == expected
    Path("cache/pong.pt").write_bytes(b"damaged")
    rb.load_model("card.toml")
    Path("site/pong.pt").unlink()
    assert rb.load_model("card.toml").sha256 == expected


def test_a_download_that_breaks_off_is_tried_again(server, monkeypatch):
    expected, retrieve, failures = publish(server).sha256, pooch.retrieve, [requests.ConnectionError()] * 2

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return retrieve(*arguments)

    monkeypatch.setattr("robustbench_rl.zoo.downloads._PAUSES", (0, 0))
    monkeypatch.setattr(pooch, "retrieve", flaky)
    assert rb.load_model("card.toml").sha256 == expected


def test_a_download_with_another_hash_is_discarded(server, cli):
    publish(server)
    torch.save(dueling_state(4)[0], "site/pong.pt")
    assert "SHA-256" in cli("evaluate --model card.toml", code=2).err
    assert not list(Path("cache").iterdir())


def test_a_failed_download_names_the_cause_and_a_local_folder_serves(server, cli, monkeypatch):
    monkeypatch.setattr("robustbench_rl.zoo.downloads._PAUSES", (0, 0))
    publish(server, "gone.pt")
    assert "answered 404" in cli("evaluate --model card.toml", code=2).err
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        publish(refusing.getsockname()[1])
        assert "connection failed (ConnectionError)" in cli("evaluate --model card.toml", code=2).err
        assert rb.load_model("card.toml", checkpoints="site").name == "card"
    assert "has no pong.pt" in cli("evaluate --model card.toml --checkpoints cache", code=2).err


def test_a_card_may_name_its_agent_in_capitals():
    Path("mine.safetensors").write_bytes((ROOT / "models/catch-dqn.safetensors").read_bytes())
    Path("mine.toml").write_text((ROOT / "models/catch-dqn.toml").read_text().replace('"dqn"', '"DQN"', 1))
    assert rb.load_model("mine.toml").agent == "dqn"
