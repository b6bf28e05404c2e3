import numpy as np
import pytest

from jaxcp.predict import predict
from tests.support import (
    TINY,
    load_reference_model,
    random_documents,
    reference_libraries,
    save_reference_model,
    write_jsonl,
)


def test_packed_rows_on_a_full_mesh_get_transformers_scores_in_the_order_of_the_text(tmp_path):
    torch, _ = reference_libraries()
    vocab = 2501  # two blocks on each tp rank, the last with padding
    folder = save_reference_model(tmp_path / "source", TINY | {"vocab_size": vocab})
    model, documents = load_reference_model(folder), random_documents([300, 1, 77, 1301, 600, 2, 700], vocab=vocab)
    documents[5]["labels"] = [-100, int(model(torch.tensor([documents[5]["input_ids"]])).logits[0, 0].argmax())]
    config = {"output_dir": tmp_path / "out", "model": {"path": folder}, "mesh": {"dp": 2, "cp": 2, "tp": 2}}

    found = predict(config | {"data": {"eval": write_jsonl(tmp_path / "eval.jsonl", documents), "seq_len": 1301}})

    losses, positions, right = [], [], 0
    for index, (line, document) in enumerate(zip(found, documents, strict=True)):
        labels = np.array(document["labels"][1:], int)
        (at,) = np.nonzero(labels != -100)
        logprobs = model(torch.tensor([document["input_ids"]])).logits[0].log_softmax(-1).detach().numpy()[at]
        want = logprobs[np.arange(len(at)), labels[at]]
        assert (line["index"], line["line"], line["num_tokens"]) == (index, index + 1, len(at))
        np.testing.assert_allclose(line["logprobs"], want, atol=1e-4, rtol=0)
        assert line["predictions"] == logprobs.argmax(-1).tolist()
        assert line["loss"] == pytest.approx(-want.sum() / max(len(at), 1), rel=1e-5)
        losses, positions, right = (
            [*losses, *-want],
            [*positions, *at + 1],
            right + (logprobs.argmax(-1) == labels[at]).sum(),
        )
    losses, positions, metrics = np.array(losses), np.array(positions), found.metrics
    assert metrics["eval_perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert metrics["eval_accuracy"] == right / len(losses) > 0
    assert sum(part["labels"] for part in metrics["eval_loss_by_position"]) == len(losses)
    for part in metrics["eval_loss_by_position"]:
        within = (part["start"] <= positions) & (positions < part["end"])
        assert part["loss"] == pytest.approx(losses[within].mean(), rel=1e-5)
