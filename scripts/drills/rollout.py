"""Fine-tunes two experts and rolls them out, through a kill. A damaged candidate comes first."""

import json
import math
import shutil

import numpy as np
from harness import ADMIN, PROSE, SCORED, Server, check, command, load, passage, wait_for


def drill(subject, scale):
    work = subject.work / "rollout"
    damaged = subject.copy("candidate")
    work.mkdir()
    subject.scale_on_disk(damaged, 200)
    (work / "text.txt").write_text(PROSE[:50_000])
    fields = {"steps": 4, "data.batch_size": 2, "data.seq_len": 64, "eval_batches": 1}
    fields |= {"finetune.train": "experts", "finetune.layers": subject.layer}
    fields |= {"finetune.experts": subject.experts, "optimizer.learning_rate": 3e-4}
    flags = (f"--config.{name}={value}" for name, value in fields.items())
    source = f"--config.init_from={subject.folder}", f"--config.data.path={work / 'text.txt'}"
    command("train", f"--workdir={work / 'run'}", *source, *flags)
    config = f"""{ADMIN}
        [rollout]
        stage_seconds = {max(0.3, 5 * scale)}
        min_tokens = {math.ceil(max(20, 200 * scale))}
        trial_every = 2
        max_latency_rise = {0.05 if scale >= 1 else 1000}
    """

    def stamps():
        return [(file.stat().st_mtime_ns, file.stat().st_size) for file in subject.folder.iterdir()]

    def start(server, candidate):
        where = f"--config={server.config}", f"--url={server.url}"
        command("rollout", "start", *where, f"--candidate={candidate}")

    def scores(server):
        return server.complete(passage(0), **SCORED)["logprobs"]["token_logprobs"][1:]

    def traffic(server):
        return load(lambda number: server.complete(passage(number, 200), max_tokens=2), 2)

    def saved():
        return json.loads((work / "server.state" / "rollout.json").read_text())

    before = stamps()
    with Server(subject.folder, config, *subject.flags, folder=work) as server:
        old = scores(server)
        start(server, damaged)
        with traffic(server):
            wait_for(lambda: server.admin()["rollout"] != "running")
        status = server.admin()
        check(status["rollout"] == "rolled back", status["summary"].replace(str(damaged), "damage"))
        check(scores(server) == old, "answers are the old ones again")
        shutil.rmtree(damaged)

        start(server, work / "run")
        with traffic(server) as first:
            wait_for(lambda: saved()["done"] or saved()["status"] != "running")
        check(len(server.admin()["replaced"]) == 1, "the experts go one at a time")
        reached = server.admin()["share"]
    shutil.rmtree(work / "run")  # And the server has been killed.

    with Server(subject.folder, config, *subject.flags, folder=work) as server:
        status = server.admin()
        check(
            status["share"] >= reached and "2 of 2" in status["summary"],
            f"after kill -9 it goes on: {status['summary']}",
        )
        with traffic(server) as second:
            wait_for(lambda: server.admin()["rollout"] != "running")
        status = server.admin()
        check(
            status["rollout"] == "finished" and len(status["replaced"]) == 2,
            f"it reached 100%, and none of {len(first) + len(second)} requests failed",
        )
        check(not np.allclose(scores(server), old, 0, 1e-5), "answers come from the new experts")
    check(stamps() == before, "the original checkpoint was not written to")
