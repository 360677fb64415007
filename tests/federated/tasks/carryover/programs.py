"""Tasks that keep something in their process. Each is the source of an app's upper half.

`gradient(client, model)` and `step(model, direction)` are given. All the HARMLESS ones compute plain gradient descent.
"""

# The variable that the refusal has to name, and the program.
HARMFUL = {
    "momentum in a dict": (
        "velocity",
        """
velocity = {}
def train(client, model):
    velocity[client.index] = 0.9 * velocity.get(client.index, 0) + gradient(client, model)
    return step(model, velocity[client.index])
""",
    ),
    "momentum by name, changed through an alias": (
        "velocity",
        """
velocity = collections.defaultdict(lambda: np.zeros(3))
def train(client, model):
    mine = velocity[client.name]
    mine *= 0.9
    mine += gradient(client, model)
    return step(model, mine)
""",
    ),
    "rows of one array": (
        "table",
        """
table = np.zeros((4, 3))
def train(client, model):
    table[client.index] = gradient(client, model)
    return step(model, table.mean(axis=0))
""",
    ),
    "control variates in a closure": (
        "controls",
        """
def make():
    controls = {}
    def train(client, model):
        if client.index not in controls:
            controls[client.index] = np.zeros(3)
        direction = gradient(client, model) - controls[client.index]
        controls[client.index] = gradient(client, model) / 2
        return step(model, direction)
    return train
train = make()
""",
    ),
    "residuals in a function's attribute": (
        "compress.residuals",
        """
def compress(key, update):
    total = update + compress.residuals.get(key, 0)
    sent = np.round(total)
    compress.residuals[key] = total - sent
    return sent
compress.residuals = {}
def train(client, model):
    return step(model, compress(client.index, gradient(client, model)))
""",
    ),
    "an attribute of the task": (
        "train.last",
        """
def train(client, model):
    train.last = getattr(train, "last", 0) / 2 + gradient(client, model)
    return step(model, train.last)
""",
    ),
    "a class's attribute": (
        "Trainer.previous",
        """
class Trainer:
    previous = {}
    def __init__(self, index):
        self.index = index
    def direction(self, new):
        old = self.previous.get(self.index)
        self.previous[self.index] = new
        return new if old is None else (new + old) / 2
def train(client, model):
    return step(model, Trainer(client.index).direction(gradient(client, model)))
""",
    ),
    "a cached object": (
        "site().velocity",
        """
class Site:
    def __init__(self):
        self.velocity = 0
    def push(self, new):
        self.velocity = 0.9 * self.velocity + new
        return self.velocity
@functools.lru_cache(maxsize=128)
def site(index):
    return Site()
def train(client, model):
    return step(model, site(client.index).push(gradient(client, model)))
""",
    ),
    "a cached dict": (
        "memory()",
        """
@functools.cache
def memory(name):
    return {"visits": 0}
def train(client, model):
    mine = memory(client.name)
    mine["visits"] += 1
    return step(model, gradient(client, model) / mine["visits"])
""",
    ),
    "a list of objects": (
        "sites[...].bias",
        """
@dataclasses.dataclass(slots=True)
class Site:
    bias: float = 0.0
sites = [Site() for _ in range(4)]
def train(client, model):
    site = sites[client.index]
    site.bias -= 0.1 * gradient(client, model).sum()
    return step(model, gradient(client, model) + site.bias)
""",
    ),
    "a round counter": (
        "rounds",
        """
rounds = 0
def train(client, model):
    global rounds
    rounds += 1
    return step(model, gradient(client, model) / rounds)
""",
    ),
    "a counter that a branch goes by": (
        "calls",
        """
calls = collections.Counter()
def train(client, model):
    calls[client.index] += 1
    rate = 1
    if calls[client.index] > 2:
        rate = 0.1
    return step(model, rate * gradient(client, model))
""",
    ),
    "an iterator": (
        "ticks",
        """
ticks = itertools.count(1)
def train(client, model):
    return step(model, gradient(client, model) / next(ticks))
""",
    ),
    "the length of a log": (
        "history",
        """
history = []
def train(client, model):
    history.append(client.name)
    return step(model, gradient(client, model) / len(history))
""",
    ),
    "a default value": (
        "seen",
        """
def smooth(new, seen=[]):
    seen.append(new)
    return np.mean(seen, axis=0)
def train(client, model):
    return step(model, smooth(gradient(client, model)))
""",
    ),
    "cached data that is scaled in place": (
        "data()",
        """
@functools.cache
def data():
    return np.ones(3)
def train(client, model):
    x = data()
    x /= 2
    return step(model, x * gradient(client, model))
""",
    ),
    "momentum that only the first round resets": (
        "velocity",
        """
velocity = {}
def train(client, model):
    if client.round == 1:
        velocity[client.index] = 0
    velocity[client.index] = 0.9 * velocity[client.index] + gradient(client, model)
    return step(model, velocity[client.index])
""",
    ),
    "momentum under a decorator and a setting": (
        "velocity",
        """
velocity = np.zeros(3)
def timed(task):
    @functools.wraps(task)
    def wrapper(*args, **kwargs):
        return task(*args, **kwargs)
    return wrapper
@timed
def train(client, model, is_heavy=True):
    if is_heavy:
        velocity[:] = 0.9 * velocity + gradient(client, model)
    return step(model, velocity)
""",
    ),
    "an array that a record changes in place": (
        "velocity",
        """
@dataclasses.dataclass
class Momentum:
    velocity: np.ndarray
    def push(self, new):
        self.velocity += new
        return self.velocity
velocity = np.zeros(3)
def train(client, model):
    return step(model, Momentum(velocity).push(gradient(client, model)))
""",
    ),
    "a window that is trimmed": (
        "window",
        """
window = []
def train(client, model):
    window.append(gradient(client, model))
    del window[:-3]
    return step(model, np.mean(window, axis=0))
""",
    ),
    "an iterator of the app's own": (
        "ticks.count",
        """
class Ticks:
    count = 0
    def __next__(self):
        self.count += 1
        return self.count
ticks = Ticks()
def train(client, model):
    return step(model, gradient(client, model) / next(ticks))
""",
    ),
    "a library that changes it": (
        "velocity",
        """
velocity = {}
def train(client, model):
    mine = velocity.setdefault(client.index, np.zeros(3))
    np.add.at(mine, [0, 1, 2], gradient(client, model))
    return step(model, mine)
""",
    ),
}

HARMLESS = {
    "caches": """
targets, ones, late = {}, None, {}
@functools.lru_cache(maxsize=2)
def zeros(index):
    return np.zeros(3)
def load(index):
    try:
        return late[index]
    except KeyError:
        late[index] = np.zeros(3)
        return late[index]
def train(client, model):
    global ones
    if ones is None:
        ones = np.ones_like(model["w"]) + 0 * model["w"]
    if client.index not in targets:
        targets[client.index] = np.full(3, client.index + 1.0)
    return step(model, ones * (model["w"] - targets[client.index]) + zeros(client.index) + load(client.index))
""",
    "a cache that is written back": """
targets = {}
def train(client, model):
    target = targets.get(client.name)
    if target is None:
        target = np.full(len(model["w"]), client.index + 1.0)
    targets[client.name] = target
    return step(model, model["w"] - target)
""",
    "a cache of one client": """
loaded = target = None
def train(client, model):
    global loaded, target
    if loaded != client.index:
        loaded, target = client.index, np.full(3, client.index + 1.0)
    return step(model, model["w"] - target)
""",
    "a cache that counts its hits": """
cache = {"hits": 0}
def load(client):
    if client.name in cache:
        cache["hits"] += 1
        return cache[client.name]
    cache[client.name] = np.full(3, client.index + 1.0)
    return cache[client.name]
def train(client, model):
    return step(model, model["w"] - load(client))
""",
    "data that is prepared on the first call": """
calls, ones, twos, is_ready = 0, None, np.full(3, 2.0), False
def train(client, model):
    global calls, ones, twos, is_ready
    calls += 1
    if calls == 1:
        ones = np.ones(3)
    if not is_ready:
        twos /= 2
        is_ready = True
    return step(model, ones * twos * gradient(client, model))
""",
    "counters and logs": """
calls, log, last, seconds = 0, [], {}, [0.0]
def train(client, model):
    global calls
    calls += 1
    began, direction = time.time(), gradient(client, model)
    log.append((client.index, direction))
    if calls % 2 == 0:
        print(calls, len(log), np.linalg.norm(direction - last.get(client.index, 0)))
    last[client.index] = direction
    seconds[0] += time.time() - began
    metrics = {"calls": calls, "seconds": seconds[0], "luck": os.urandom(1)[0]}
    return Result(step(model, direction).value, 1, metrics)
""",
    "an object that is reused": """
class Learner:
    def __init__(self):
        self.w, self.velocity, self.rate, self.calls, self.losses = None, np.zeros(3), 0.1, 0, []
    def load(self, model):
        self.w = model["w"].copy()
        self.velocity[:] = 0
    def fit(self, target):
        self.calls += 1
        for _ in range(1):
            self.velocity *= 0.9
            self.velocity += self.w - target
            self.w -= self.rate * self.velocity
            self.losses.append(float(self.w.sum()))
        return self.w, self.calls
learner, cached = Learner(), functools.cache(lambda index: Learner())
def train(client, model):
    learner.load(model)
    w, calls = learner.fit(client.index + 1)
    mine = cached(client.index)
    mine.load(model)
    return Result({"w": (w + mine.fit(client.index + 1)[0]) / 2}, metrics={"calls": calls})
""",
    "buffers": """
weights, scratch, total, parts = {"w": np.zeros(3)}, np.zeros(3), np.zeros(3), []
def train(client, model):
    for name, array in weights.items():
        np.copyto(array, model[name])
    np.subtract(weights["w"], client.index + 1, out=scratch)
    total.fill(0)
    parts.clear()
    parts.append(scratch)
    for part in parts:
        np.add(total, part, out=total)
    weights["w"] -= 0.1 * total / len(parts)
    return Result(weights)
""",
    "a global that is loaded from client.state": """
current = {}
def train(client, model):
    current["visits"] = client.state.get("visits", 0)
    current["visits"] += 1
    client.state.update(current)
    return step(model, gradient(client, model) * current["visits"] / client.round)
""",
    "layers in a list": """
class Layer:
    def __init__(self):
        self.w, self.slope = np.zeros(3), np.zeros(3)
layers = [Layer()]
def parameters():
    return [layer.w for layer in layers]
def train(client, model):
    for parameter, array in zip(parameters(), model.values()):
        parameter[:] = array
    for layer in reversed(layers):
        layer.slope *= 0
        layer.slope += layer.w - client.index - 1
        layer.w -= 0.1 * layer.slope
    return Result({"w": parameters()[0].copy()})
""",
    "logs that pass by the result": """
calls, history, losses = 0, [], np.zeros(4)
def work(client, model):
    global calls
    calls += 1
    history.append(gradient(client, model))
    return {"direction": history[-1], "calls": calls}
def train(client, model):
    found = work(client, model)
    losses[client.index] += found["direction"].sum()
    return Result(step(model, found["direction"]).value, 1, {"calls": found["calls"], "loss": losses.sum()})
""",
    "a count beside the result in a record": """
@dataclasses.dataclass
class Report:
    model: dict
    calls: int
Pair, calls = collections.namedtuple("Pair", "model calls"), 0
def train(client, model):
    global calls
    calls += 1
    report = Report(step(model, gradient(client, model)).value, calls)
    first, _ = Pair(report.model, calls=report.calls)
    second, count = [first, calls]
    return Result(**{"value": second, "metrics": {"calls": count}})
""",
    "resets in a decorator, a `with` and a setter": """
total = np.zeros(3)
def from_zero(task):
    @functools.wraps(task)
    def wrapper(*args, **kwargs):
        total[:] = 0
        return task(*args, **kwargs)
    return wrapper
class Sum:
    def __enter__(self):
        self.first = np.zeros(3)
    def __exit__(self, *error):
        pass
    def _start(self, array):
        self.second = array.copy()
    start = property(fset=_start)
sums = Sum()
@from_zero
def train(client, model):
    with sums:
        sums.first += gradient(client, model)
    sums.start = sums.first
    sums.second /= 2
    np.add(total, sums.second, out=total)
    return step(model, 2 * total)
""",
    "entries that are deleted": """
parts, popped, deleted = [], {}, {}
def train(client, model):
    del parts[:]
    popped.pop("v", None)
    if "v" in deleted:
        del deleted["v"]
    parts.append(gradient(client, model))
    popped["v"] = popped.get("v", 0) + sum(parts)
    deleted["v"] = deleted.get("v", 0) + popped["v"]
    return step(model, deleted["v"])
""",
    "resets by a setting and in the first step": """
total, velocity = np.zeros(3), None
def train(client, model, keep=False):
    global velocity
    if not keep:
        total[:] = 0
    for epoch in range(1):
        if epoch == 0:
            velocity = gradient(client, model)
        else:
            velocity = 0.9 * velocity + gradient(client, model)
    total[:] = total + velocity
    return step(model, total)
""",
    "caches that are sized by the arguments": """
shards, ones = [], None
class Single:
    instance = None
    def __init__(self, size):
        self.ones = np.ones(size)
def train(client, model):
    global ones
    while len(shards) <= client.index:
        shards.append(len(shards) + 1.0)
    if ones is None:
        made = np.ones(len(model["w"]))
        ones = made
    if Single.instance is None:
        Single.instance = Single(len(model["w"]))
    return step(model, ones * Single.instance.ones * (model["w"] - shards[client.index]))
""",
    "a buffer that is filled out of sight": """
first, second = np.zeros(3), np.zeros(3)
def fill():
    second[:] = first
methods = {"plain": fill}
def train(client, model, method="plain"):
    np.subtract(model["w"], client.index + 1, first)
    methods[method]()
    return step(model, (first + second) / 2)
""",
    "a buffer with two names": """
flat = np.zeros(6)
w = flat[:3]
def train(client, model):
    flat[:] = np.tile(model["w"], 2)
    w[:] -= 0.1 * (w - client.index - 1)
    return Result({"w": w.copy()})
""",
    "a class that cannot be hashed": """
class Comparable(type):
    def __eq__(cls, other):
        return cls is other
class Options(metaclass=Comparable):
    scale = 1.0
options = Options()
def train(client, model):
    return step(model, options.scale * gradient(client, model))
""",
    "a count in a file's name": """
calls = 0
def train(client, model):
    global calls
    calls += 1
    np.save(client.out / f"{calls}.npy", gradient(client, model))
    return step(model, np.load(client.out / f"{calls}.npy"))
""",
    "a generator": """
rng = np.random.default_rng()
def train(client, model):
    return step(model, gradient(client, model) + 0 * rng.normal())
""",
}

TORCH = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
    def forward(self, target):
        return ((self.w - target) ** 2).sum() / 2
class Personal(Net):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 1).double()
    def forward(self, target):
        return super().forward(target) + (self.head(self.w[:1].detach()) - target).square().sum()
def tensors(model):
    return {name: torch.tensor(array) for name, array in model.items()}
def descend(net, optimizer, client):
    optimizer.zero_grad()
    net(client.index + 1).backward()
    optimizer.step()
    return Result({"w": net.w.detach().numpy().copy()})
"""

HARMFUL_WITH_TORCH = {
    "an optimiser's momentum": (
        "optimizer",
        """
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
def train(client, model):
    set_weights(net, model)
    return descend(net, optimizer, client)
""",
    ),
    "each client's cached Adam": (
        "build()",
        """
@functools.cache
def build(index):
    net = Net()
    return net, torch.optim.Adam(net.parameters())
def train(client, model):
    net, optimizer = build(client.index)
    net.load_state_dict(tensors(model))
    return descend(net, optimizer, client)
""",
    ),
    "control variates in a network for each client": (
        "variates[...].w",
        """
variates = [Net() for _ in range(4)]
def train(client, model):
    net, own = set_weights(Net(), model), variates[client.index].state_dict()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        net(client.index + 1).backward()
        optimizer.step()
        net.load_state_dict({"w": net.w.detach() + 0.1 * own["w"]})
    own["w"] = own["w"] + tensors(model)["w"] - net.w.detach()
    variates[client.index].load_state_dict(own)
    return Result(get_weights(net))
""",
    ),
    "a schedule": (
        "optimizer",
        """
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
def train(client, model):
    result = descend(set_weights(net, model), optimizer, client)
    schedule.step()
    return result
""",
    ),
    "a personal head": (
        "net.head.bias",
        """
net = Personal()
def train(client, model):
    net.load_state_dict(tensors(model), strict=False)
    return descend(net, torch.optim.SGD(net.parameters(), lr=0.1), client)
""",
    ),
    "each client's own network": (
        "nets[...].head.bias",
        """
nets = {}
def train(client, model):
    if client.name not in nets:
        nets[client.name] = Personal()
    net = nets[client.name]
    net.load_state_dict(net.state_dict() | tensors(model))
    return descend(net, torch.optim.SGD(net.parameters(), lr=0.1), client)
""",
    ),
    "control variates in the gradients": (
        "controls",
        """
controls = {}
def train(client, model):
    net = set_weights(Net(), model)
    mine = controls.setdefault(client.index, [torch.zeros_like(one) for one in net.parameters()])
    net(client.index + 1).backward()
    for parameter, control in zip(net.parameters(), mine):
        parameter.grad.data.add_(control, alpha=-1)
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    controls[client.index] = [one.grad.clone() for one in net.parameters()]
    return Result(get_weights(net))
""",
    ),
    "momentum that a helper applies": (
        "velocity",
        """
velocity = collections.defaultdict(dict)
def push(net, mine):
    for name, parameter in net.named_parameters():
        mine[name] = 0.9 * mine.get(name, 0) + parameter.grad
        parameter.data -= 0.1 * mine[name]
def train(client, model):
    net = set_weights(Net(), model)
    net(client.index + 1).backward()
    push(net, velocity[client.index])
    return Result(get_weights(net))
""",
    ),
    "a counter in a new optimiser's rate": (
        "calls",
        """
calls = 0
def train(client, model):
    global calls
    calls += 1
    net = set_weights(Net(), model)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for group in optimizer.param_groups:
        group["lr"] = 0.1 / calls
    return descend(net, optimizer, client)
""",
    ),
}

HARMLESS_WITH_TORCH = {
    "a network and an optimiser without memory": """
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
def train(client, model):
    for group in optimizer.param_groups:
        group["lr"] = 0.1 + 1e-15 * client.round
    for parameter, array in zip(net.parameters(), model.values()):
        parameter.data = torch.tensor(array)
    return descend(net, optimizer, client)
""",
    "an optimiser that is cleared": """
net = optimizer = None
def train(client, model):
    global net, optimizer
    if net is None:
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    else:
        optimizer.state.clear()
    torch.nn.utils.vector_to_parameters(torch.tensor(model["w"]), net.parameters())
    return descend(net, optimizer, client)
""",
    "momentum that is zeroed": """
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
def train(client, model):
    for state in optimizer.state.values():
        for value in state.values():
            if torch.is_tensor(value):
                value.zero_()
    return descend(set_weights(net, model), optimizer, client)
""",
    "a head that starts anew": """
net = Personal()
def train(client, model):
    net.load_state_dict(tensors(model), strict=False)
    for parameter in net.head.parameters():
        parameter.data.fill_(0.5)
    return descend(net, torch.optim.SGD(net.parameters(), lr=0.1), client)
""",
    "a head from client.state": """
net = Personal()
first = get_weights(net.head)
def train(client, model):
    net.load_state_dict(tensors(model), strict=False)
    set_weights(net.head, client.state.get("head", first))
    result = descend(net, torch.optim.SGD(net.parameters(), lr=0.1), client)
    client.state["head"] = get_weights(net.head)
    return result
""",
    "a trainer that times itself": """
class Base:
    def __init__(self):
        self.net, self.costs = Net(), {"rounds": 0}
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)
    def load(self, model):
        self.optimizer.state.clear()
class Trainer(Base):
    def load(self, model):
        super().load(model)
        set_weights(self.net, model)
    def train(self, target):
        self.net.train()
        self.optimizer.zero_grad()
        self.net(target).backward()
        self.optimizer.step()
        self.costs["rounds"] += 1
trainer = functools.cache(lambda index: Trainer())
def train(client, model):
    mine = trainer(client.index)
    mine.load(model)
    mine.train(client.index + 1)
    return Result(get_weights(mine.net))
""",
    "a trainer that shares its network and optimiser": """
class Trainer:
    def __init__(self, net, optimizer):
        self.net, self.optimizer = net, optimizer
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
trainer = Trainer(net, optimizer)
def train(client, model):
    set_weights(net, model)
    if optimizer.state:
        optimizer.state.clear()
    return descend(trainer.net, trainer.optimizer, client)
""",
    "a whole network that starts anew": """
net = Personal()
first = tensors(get_weights(net))
def train(client, model):
    net.load_state_dict(first, strict=False)
    net.load_state_dict(tensors(model), strict=False)
    return descend(net, torch.optim.SGD(net.parameters(), lr=0.1), client)
""",
    "a head that is replaced": """
net = Personal()
def train(client, model):
    net.load_state_dict(tensors(model), strict=False)
    net.head = torch.nn.Linear(1, 1).double()
    return descend(net, torch.optim.SGD(net.parameters(), lr=0.1), client)
""",
    "a frozen part": """
@functools.cache
def build():
    net = Personal()
    net.head.requires_grad_(False)
    return net
def train(client, model):
    net = set_weights(build(), model)
    return descend(net, torch.optim.SGD([net.w], lr=0.1), client)
""",
}
