"""Reading from an app's source whether a model is loaded before each use. Nothing here is run."""

import inspect
import runpy
import textwrap

import pytest

from covey.federated.journal.hidden_state.loading import reads_old_weights
from covey.federated.journal.hidden_state.syntax import Mention

HELPERS = """
def evaluate(weights, model):
    model.load_state_dict(dict(zip(model.state_dict().keys(), weights)))
    return model(x)

def accuracy(model):
    return accuracy(model) if again else model(x)
"""
LOADED_FIRST = [
    "set_weights(net, w)(x)",
    "evaluate(w, model=net); net(x)",
    "net.eval()\nnet = net.to('cpu')\nset_parameters(net, w)\naccuracy(net)",
    "with no_grad():\n for p, a in zip(net.parameters(), w):\n  p.data.copy_(a.to(p.dtype))\nnet(x)",
    "for name, p in net.named_parameters():\n p.data = w[name]\nnet(x)",
    "device = next(net.parameters()).device\nprint(sum(p.numel() for p in net.parameters()))",
    "own = net.state_dict()\nown.update(w)\nnet.load_state_dict(own)\nnet(x)",
    "own = net.state_dict()\nfor name in own:\n own[name].copy_(w[name])\nnet(x)",
    "print(net)\nfor name in w:\n getattr(net, name).data = w[name]\nnet(x)",
    "net.load_state_dict({name: w[name].to(p.dtype) for name, p in net.state_dict().items()})\nnet(x)",
    "vector_to_parameters(w, net.parameters())\nnet(x)",
    "if due:\n set_weights(net, w)\nif due:\n net(x)",
    "if due:\n set_weights(net, w)\nelse:\n net.set_weights(v)\nnet(x)",
]
READ_FIRST = [
    "accuracy(net)",
    "if better:\n set_weights(net, w)\nsave(net.state_dict())",
    "set_weights(net, mix(get_weights(net), w))",
    "for p, a in zip(net.parameters(), w):\n p.data.add_(a - p.data)",
    "for p, a in zip(net.parameters(), w):\n p.data += a",
    "for p, q in zip(net.parameters(), other.parameters()):\n q.copy_(p)",
    "other.load_state_dict(net.state_dict())",
    "own = net.state_dict()\nfor name in own:\n own[name] = (own[name] + w[name]) / 2\nnet.load_state_dict(own)",
    "net.training = False\nnet(x)",
    "old = [p.clone() for p in net.parameters()]\nset_weights(net, w)",
    "old = {name: p for name, p in net.state_dict().items()}",
]


@pytest.mark.parametrize("body", LOADED_FIRST + READ_FIRST)
def test_a_model_that_is_loaded_first_is_told_from_one_that_is_read_first(tmp_path, body):
    (path := tmp_path / "app.py").write_text(f"{HELPERS}\ndef on_round(net):\n{textwrap.indent(body, ' ')}\n")
    functions = {name: one.__code__ for name, one in runpy.run_path(str(path)).items() if inspect.isfunction(one)}
    assert reads_old_weights([Mention(functions["on_round"], "net")], functions, ()) == (body in READ_FIRST)
