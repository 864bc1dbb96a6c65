"""What `jw.from_torch` serves is what the module gives. `.ci/torch` runs these."""

import copy
import dataclasses
import os
import re
import runpy
import subprocess
import sys
import threading

import numpy as np
import pytest

import joulewire as jw
from joulewire_protocol.tensors import as_tensor
from joulewire_tracer.program.structure import mapped
from tests.support.examples import FOLDER

torch = pytest.importorskip("torch")
nn = torch.nn


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.forward = function
        for name, part in parts.items():
            setattr(self, name, part)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def as_arrays(result):
    return mapped(lambda each: as_tensor(each) if torch.is_tensor(each) else each, result)


def assert_close(actual, expected, tolerance=1e-4):
    found = jw.compare(actual, as_arrays(expected), rtol=tolerance, atol=tolerance)
    assert found.passed, str(found)


def check(client, program, module, *arguments, tolerance=1e-4):
    actual = client.run(program, *arguments, executor="reference").value
    assert_close(actual, module(*arguments), tolerance)
    return actual


def ports(client, program):
    client.register("exported", program)
    description = client.programs()["exported"]
    client.unregister("exported")
    return description["model"]


def test_a_batch_of_one_varies_and_the_program_goes_wherever_programs_go(server, tmp_path, capfd):
    module = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    program = jw.from_torch(module, np.ones((1, 4), np.float32))
    assert capfd.readouterr() == ("", "")
    assert module.training
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert b".py" not in program.data.tobytes()

    program.save(tmp_path / "mlp.jwb")
    program.save(tmp_path / "mlp.onnx")
    x = torch.randn(5, 4, requires_grad=True)
    with server.client() as client, server.client() as other:
        assert ports(client, program) == (
            "(input: float32[input_0, 4]) -> (output: float32[input_0, 2])"
        )
        check(client, jw.load(tmp_path / "mlp.jwb"), module, x)
        check(client, jw.load(tmp_path / "mlp.onnx"), module, x)
        assert_close(client.run(program, client.put(x), verify=True).value, module(x))
        for result, rows in zip(client.map(program, [x, x[:1]]), [x, x[:1]], strict=True):
            assert_close(result.value, module(rows))
        out = np.empty((5, 2), np.float32)
        assert client.run(program, x, out=out).value is out
        assert client.profile(program, x).best

        client.register("mlp", program)
        check(other, "mlp", module, x)
        with pytest.raises(jw.InputError, match="axis 1 must have size 4"):
            other.run("mlp", torch.ones(2, 5))
        np.save(tmp_path / "x.npy", as_tensor(x))
        command = [sys.executable, "-m", "joulewire", "run", "mlp", "x.npy", "-o", "y.npy"]
        remote = {"JOULEWIRE_URL": server.url, "JOULEWIRE_TOKEN": server.token}
        subprocess.run(command, cwd=tmp_path, env=os.environ | remote, check=True)
        assert_close(np.load(tmp_path / "y.npy"), module(x))
        client.unregister("mlp")


def test_resnet18_takes_other_batches_and_images(client):
    from benchmarks.torch_exports import resnet18

    module = resnet18(width=4)
    program = jw.from_torch(module, torch.randn(1, 3, 64, 64))
    for shape in [(1, 3, 64, 64), (2, 3, 97, 33), (3, 3, 8, 8)]:
        check(client, program, module, torch.randn(shape))


def test_a_transformer_takes_other_lengths_with_a_mask(client):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    module = nn.TransformerEncoder(layer, 1).eval()

    def arguments(batch, length):
        padding = torch.arange(length).expand(batch, -1) > length // 2
        return torch.randn(batch, length, 16), None, padding

    program = jw.from_torch(module, *arguments(1, 6))
    for sizes in [(1, 1), (4, 11)]:
        check(client, program, module, *arguments(*sizes))


def test_distilbert_takes_other_batches_with_a_mask_and_can_be_batched(trusting):
    from transformers import DistilBertConfig, DistilBertModel

    sizes = {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    module = DistilBertModel(DistilBertConfig(**sizes)).eval()
    program = jw.from_torch(module, torch.arange(5)[None], torch.ones(1, 5, dtype=torch.int64))
    ids, mask = torch.randint(50, (3, 9)), torch.ones(3, 9, dtype=torch.int64).tril(4)
    with trusting.client() as client:
        client.register("distilbert", program, max_batch_size=8)
        result = client.run("distilbert", ids, mask)
        with pytest.raises(jw.InputError, match="axis 0 must be 'input_ids_0', here 3"):
            client.run("distilbert", ids, mask[:1])
        client.unregister("distilbert")
    assert result.report.executor == "onnxruntime"
    assert_close(result.value["last_hidden_state"], module(ids, mask).last_hidden_state)


def test_an_lstm_takes_its_state_and_other_lengths(client):
    module = nn.LSTM(4, 8, batch_first=True)

    def arguments(batch, length):
        return torch.randn(batch, length, 4), (torch.randn(1, batch, 8), torch.randn(1, batch, 8))

    program = jw.from_torch(module, *arguments(1, 5))
    for sizes in [(1, 5), (4, 9)]:
        check(client, program, module, *arguments(*sizes))


def test_bfloat16_is_taken_and_given(client):
    layers = nn.Conv1d(2, 4, 3), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3), nn.Softmax(-1)
    module = nn.Sequential(*layers).bfloat16()
    x = torch.randn(5, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    program = jw.from_torch(module, x[:1])
    assert check(client, program, module, x, tolerance=2e-2).dtype == "bfloat16"
    assert_close(client.run(program, client.put(x), executor="xla").value, module(x), 2e-2)
    assert_close(next(iter(client.map(program, [x]))).value, module(x), 2e-2)


@dataclasses.dataclass
class Scores:
    best: object
    rows: int


def test_nested_arguments_and_results_keep_their_structure(client):
    def forward(pair, unused, scale, bias):
        total = (pair["a"] + pair["b"]) * scale
        scores = Scores(total.max(1), total.shape[0])
        return {"scores": scores, "unused": [pair["a"], None, "text", 0.1], "same": (total, total)}

    a, b, unused = torch.randn(3, 2, 3)
    program = jw.from_torch(Calling(forward), {"a": a, "b": b}, unused, 2.0, None)
    assert re.findall(r"([\w.]+):", ports(client, program)) == [
        *("pair.a", "pair.b", "unused", "scores.best.values", "scores.best.indices"),
        *("scores.rows", "unused.0", "unused.3", "same.0", "same.1"),
    ]
    a, b = torch.randn(2, 7, 4)
    value = client.run(program, {"b": b, "a": a}, unused, 2.0, None, executor="xla").value
    assert type(value["scores"]) is Scores
    assert (type(value["scores"].rows), value["scores"].rows) == (int, 7)
    assert_close(value["scores"].best.indices, (a + b).argmax(1))
    assert value["unused"][1:] == [None, "text", 0.1]
    assert_close(value["unused"][0], a)
    assert_close(value["same"], ((a + b) * 2,) * 2)
    with pytest.raises(jw.InputError, match=r"the constant 2\.0"):
        client.run(program, {"a": a, "b": b}, unused, 3.0, None)


def test_a_dict_that_is_read_in_order_must_come_in_that_order(client):
    a, b = torch.randn(2, 3)
    program = jw.from_torch(Calling(lambda parts: torch.cat([*parts.values()])), {"a": a, "b": b})
    with pytest.raises(jw.InputError, match="order"):
        client.run(program, {"b": b, "a": a})


def test_a_written_argument_is_written_by_the_program_and_not_by_the_export(client):
    module, example = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2)), -torch.ones(2, 3)
    program = jw.from_torch(module, example)
    assert (example == -1).all()
    here = torch.randn(5, 3)
    there = here.clone()
    assert_close(client.run(program, there, executor="xla").value, module(here))
    assert torch.equal(there, here)


def _at_the_edges(a, b, i, j):
    return {
        "log1p": a.abs().log1p(),
        "expm1": a.expm1(),
        "logsigmoid": nn.functional.logsigmoid(a),
        "logaddexp": torch.logaddexp(a, b),
        "logaddexp2": torch.logaddexp2(a, b),
        "atan2": torch.atan2(a, b),
        "remainders": (a % (b + 2), a % -0.3, 7 % (b + 2), i % j, i % -7, 100 % j),
        "by sizes": (a % a.size(0), i % i.size(0), i.size(0) % j, a.size(0) % (b + 2)),
        "quotients": [
            torch.div(x, y, rounding_mode=mode)
            for x, y in [(i, j), (i, -10), (a, 4)]
            for mode in ("trunc", "floor")
        ],
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_that_no_example_has_are_right_too(trusting, dtype):
    floats = torch.tensor([0, 1e-8, -1e-8, 0.5, -1.5, 17, -17, 50, -60, 1e6], dtype=dtype)
    integers = torch.tensor([1, -1, 2, -3, 7, -7, 10, 123456789, -1798701986, 2**40 + 1])
    pairs = [torch.cartesian_prod(each, each).T.contiguous() for each in (floats, integers)]
    module, usual = Calling(_at_the_edges), torch.rand(2, 3, dtype=dtype)
    program = jw.from_torch(module, *usual, *torch.randint(1, 9, (2, 3)))
    arguments = (*pairs[0], *pairs[1])
    with trusting.client() as client:
        for executor in ("auto", "xla", "reference"):
            actual = client.run(program, *arguments, executor=executor).value
            found = jw.compare(actual, as_arrays(module(*arguments)), rtol=1e-4, atol=1e-30)
            assert found.passed, f"{executor}: {found}"


@pytest.mark.parametrize("as_floats", [False, True])
def test_a_query_that_sees_no_key_gets_zeros(trusting, as_floats):
    def mask(*visible):
        allowed = torch.ones(1, 1, 3, 3).bool().tril() & torch.tensor(visible).bool()
        return torch.where(allowed, 0, -torch.inf) if as_floats else allowed

    module = Calling(lambda x, m: nn.functional.scaled_dot_product_attention(x, x, x, m))
    x = torch.randn(2, 2, 3, 4)
    program = jw.from_torch(module, x, mask(1, 1, 1))
    with trusting.client() as client:
        assert_close(client.run(program, x, mask(0, 1, 1)).value, module(x, mask(0, 1, 1)))
        check(client, program, module, x, mask(0, 0, 1))


def _asserting(x):
    assert len(x.shape) == 2
    assert x.shape[0] <= 4
    return x + 1


BRANCHES = {
    "large": lambda x: x * 2 if x.shape[0] > 4 else x * 3,
    "huge": lambda x: x * 2 if x.shape[0] > 100_000 else x * 3,
    "one": lambda x: x * 2 if x.shape[0] == 1 else x * 3,
    "hundred": lambda x: x * 2 if x.shape[0] == 100 else x * 3,
    "odd": lambda x: x * 2 if x.shape[0] % 2 else x * 3,
    "same at first": lambda x: x[:16] if x.shape[0] > 8 else x,
    "int": lambda x: x / int(x.shape[0]),
    "empty": lambda x: x.sum(0) if x.shape[0] else x.sum(0) + 1,
    "asserting": _asserting,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_an_axis_that_decides_a_branch_is_fixed_and_the_other_varies(client, name):
    module = Calling(BRANCHES[name])
    program = jw.from_torch(module, torch.zeros(2, 3))
    check(client, program, module, torch.randn(2, 6))
    with pytest.raises(jw.InputError, match="axis 0 must have size 2"):
        client.run(program, torch.randn(3, 3))


@pytest.mark.parametrize(
    ("branch", "example", "other"),
    [
        (lambda rows, columns: rows == columns, (3, 3), (3, 4)),
        (lambda rows, columns: (rows > 8) & (columns > 8), (2, 3), (9, 9)),
    ],
)
def test_a_branch_on_two_sizes_is_never_taken_wrongly(trusting, branch, example, other):
    module = Calling(lambda x: x * 2 if branch(*x.shape) else x * 3)
    program = jw.from_torch(module, torch.ones(example))
    with trusting.client() as client:
        for executor in ("reference", "onnxruntime"):
            x = torch.randn(example)
            assert_close(client.run(program, x, executor=executor).value, module(x))
            with pytest.raises(jw.InputError, match=r"but axis \d must"):
                client.run(program, torch.ones(other), executor=executor)


def test_an_example_of_one_row_keeps_its_own_branch(client):
    module = Calling(BRANCHES["one"])
    program = jw.from_torch(module, torch.ones(1, 3))
    check(client, program, module, torch.randn(1, 4))
    with pytest.raises(jw.InputError, match="axis 0 must have size 1"):
        client.run(program, torch.randn(2, 3))


def test_a_length_varies_up_to_the_modules_own_limit(client):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(20, 4))
            self.tokens = nn.Embedding(10, 4)
            self.lock, self.library = threading.Lock(), torch  # neither can be copied

        def forward(self, ids):
            return self.tokens(ids) + self.table[: ids.shape[1]]

    module = Positions()
    program = jw.from_torch(module, torch.tensor([[7]]))
    check(client, program, module, torch.randint(10, (2, 20)))
    with pytest.raises(jw.JoulewireError):
        client.run(program, torch.randint(10, (2, 21)))


def test_a_program_of_torch_export_is_taken(client, tmp_path):
    module, x = nn.Linear(3, 2), torch.randn(4, 3)
    batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=batch), tmp_path / "m.pt2")
    with pytest.raises(jw.PayloadError, match=r"jw\.from_torch\(torch\.export\.load"):
        jw.load(tmp_path / "m.pt2")
    program = jw.from_torch(torch.export.load(tmp_path / "m.pt2"), x)
    check(client, program, module, torch.randn(7, 3))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + 1


def _exporting_otherwise(x):
    return x + 0.01 if torch.compiler.is_exporting() else x + 0


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (nn.BatchNorm1d(30), r"changes its running_mean .* \.eval\(\)"),
        (nn.Dropout(), r"other results each time.* \.eval\(\)"),
        (Counting().eval(), "changes its calls .* pass that state as an argument"),
        (Calling(lambda x: x + torch.rand(30)).eval(), "pass its random numbers"),
        (Calling(lambda x: x if x.sum() > 0 else -x), r"test_from_torch.py:\d+: .* torch\.where"),
        (Calling(lambda x: torch.from_numpy(np.sin(x.numpy()))), "cannot export .*numpy"),
        (Calling(_exporting_otherwise), "disagrees with the module, in 'output'"),
        (Calling(lambda x: {"a": object()}), r"result\['a'\] is a object"),
        (Calling(lambda x: None), "returns no tensor"),
        (nn.Linear(5, 2), "fails on the examples, with RuntimeError: .*mat1"),
        (torch.relu, "takes a torch.nn.Module"),
    ],
)
def test_what_cannot_be_right_is_refused_and_the_module_is_untouched(module, words, capfd):
    state = module.state_dict if isinstance(module, nn.Module) else dict
    before = copy.deepcopy(state())
    with pytest.raises(jw.TraceError, match=words):
        jw.from_torch(module, torch.randn(4, 30))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert capfd.readouterr() == ("", "")


def test_dropout_is_noticed_on_an_example_of_zeros():
    with pytest.raises(jw.JoulewireError, match=r"\.eval\(\)"):
        jw.from_torch(nn.Dropout(), torch.zeros(4, 30))


def test_a_module_given_as_a_function_names_from_torch(client):
    module, x = nn.Linear(3, 2), torch.randn(4, 3)
    with pytest.warns(jw.JoulewireWarning, match=r"ran in the client.*jw\.from_torch"):
        assert torch.equal(client.run(module, x).value, module(x))
    with pytest.raises(jw.TraceError, match=r"jw\.from_torch"):
        client.run(module, x.numpy())
    with pytest.raises(jw.TraceError, match=r"jw\.from_torch"):
        jw.trace(module.forward, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_function_takes_tensors_with_gradients(client, dtype):
    x = torch.arange(6, dtype=dtype, requires_grad=True)
    assert_close(client.run(lambda v: v * 2 + x, x).value, x * 3)


def test_the_text_example_gives_the_tokens_of_transformers(trusting, capsys):
    example = runpy.run_path(str(FOLDER / "generate_text.py"))
    text = "Once upon a time, there was a"
    with trusting.client() as client:
        tokens = example["main"](client, example["export"](), text)
        assert not client.tensors()
    prompt = example["AutoTokenizer"].from_pretrained(example["REPOSITORY"])(text).input_ids
    model = example["NextToken"]().model
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    assert [*prompt, *tokens] == expected[0].tolist()
    assert re.search(r"\n[\d.e-]+ J per token \(\w+\)\n$", capsys.readouterr().out)


def test_the_classifier_example(client, capsys):
    runpy.run_path(str(FOLDER / "from_torch.py"))["main"](client)
    client.unregister("classifier")
    assert capsys.readouterr().out.startswith("160 of 160 elements agree")
