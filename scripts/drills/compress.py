"""Compresses the model, and serves the original with that plan's stand-ins."""

from harness import PROSE, SCORED, Server, check, command, passage, perplexity, wait_for


def drill(subject, scale):
    text = subject.work / "prose.txt"
    out = subject.work / "compressed"
    text.write_text(PROSE[-200_000:])
    size = (
        f"--keep_experts={subject.moe.num_experts * 3 // 4}",
        f"--max_tokens={max(400, int(12_000 * scale))}",
    )
    print(
        " ",
        command("compress", f"--model={subject.folder}", f"--data={text}", f"--out={out}", *size),
    )

    scores = []
    for memory in (1, 1e-9):  # Under the second limit, memory is always short.
        config = f'[qos]\nstand_ins = "{out}"\nmemory = {memory}'
        with Server(subject.folder, config, *subject.flags) as server:
            wait_for(lambda: server.metric("qos_signal", signal="memory") > 0)
            scores.append(perplexity([server.complete(passage(i), **SCORED) for i in range(8)]))
            is_on = server.metric("stand_ins_active")
            check(
                is_on == (memory < 1),
                f"stand-ins are {'on' if is_on else 'off'}: perplexity {scores[-1]:.2f}",
            )
            check(not server.recompiled, f"compiled anew: {server.recompiled or None}")
    check(scores[0] != scores[1], "stand-ins change the answers")
