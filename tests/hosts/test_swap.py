"""`vaezoo.swap` on small hosts of our own, and on diffusers' classes, which have halves of the other kinds."""

import copy
import gc
import inspect
import io
import types
import warnings
import weakref

import accelerate.hooks
import diffusers
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import vaezoo
from tests.hosts import laws, small_hosts
from tests.hosts.laws import Host, through_vaezoo
from tests.hosts.small_hosts import KL, Wan, WanDecoder, WanEncoder
from tests.swap_in import test_pipelines as pipelines
from tests.zoo import close, gradients, least, loss_of, noise, oracle, same_gradients, small
from vaezoo._hosts.halves import owner_in
from vaezoo._measure import peak_memory


def in_diffusers(kind, *shape):
    return Host(
        lambda: oracle(small(kind)),
        shape,
        encode=lambda vae, x: vae.encode(x).latent_dist.mode(),
        decode=lambda vae, z: vae.decode(z).sample,
    )


class ReturningLists:
    def forward(self, x, feat_cache=None, feat_idx=[0]):  # noqa: B006
        len(feat_cache)  # Such a host fails without a list.
        return super().forward(x, feat_cache, feat_idx), feat_cache, feat_idx


class EncoderReturningLists(ReturningLists, WanEncoder):
    pass


class DecoderReturningLists(ReturningLists, WanDecoder):
    pass


CLIP, PICTURE = (1, 3, 9, 8, 12), (2, 3, 8, 12)
HOSTS = {
    "wan": Host(Wan, CLIP),
    "kl": Host(KL, PICTURE),
    "inner-quant": Host(lambda: KL(inner_quant=True), PICTURE),
    "odd-sides": Host(KL, (1, 3, 11, 9)),
    "odd-clip": Host(Wan, (2, 3, 7, 11, 9)),
    "one-frame": Host(Wan, (1, 3, 1, 8, 8)),
    "returning-lists": Host(lambda: Wan(encoder=EncoderReturningLists, decoder=DecoderReturningLists), CLIP),
    "diffusers-kl": in_diffusers("kl", 1, 3, 16, 24),
    "diffusers-flux2": in_diffusers("flux2", 1, 3, 16, 24),
    "diffusers-qwen": in_diffusers("qwen", 1, 3, 9, 16, 16),
    "diffusers-residual": in_diffusers("wan22", 1, 3, 9, 32, 32),
    "diffusers-hunyuan15": in_diffusers("hunyuan15", 1, 3, 9, 16, 32),
}
WAN, PLAIN = HOSTS["wan"], HOSTS["kl"]
both_kinds = pytest.mark.parametrize("host", [WAN, PLAIN], ids=["wan", "kl"])


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.quick_cases("^(wan|kl|returning-lists)$")
def test_the_values_are_the_hosts(name):
    laws.has_the_hosts_values(HOSTS[name])


@pytest.mark.parametrize(
    "how", [{}, {"checkpointing": True}, {"max_memory": "2MiB"}], ids=["plain", "switch", "budget"]
)
@pytest.mark.parametrize("name", ["wan", "kl", "one-frame", "inner-quant", "diffusers-residual", "diffusers-hunyuan15"])
@pytest.mark.quick_cases("^(wan-switch|kl-budget)")
def test_the_gradients_are_the_hosts(name, how):
    budget = {"max_memory": "16MiB"} if "max_memory" in how and name.startswith("diffusers") else {}
    laws.has_the_hosts_gradients(HOSTS[name], **how | budget)


def test_the_hosts_switch_for_checkpointing_saves_memory():
    _, swapped = WAN.pair()
    z = noise(1, 4, 3, 6, 6)

    def saved_bytes():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            swapped.decode(z)
        return sum(sizes)

    plain = saved_bytes()
    swapped.model.decoder.gradient_checkpointing = True
    assert saved_bytes() < plain / 2


@both_kinds
@pytest.mark.quick_cases("kl")
def test_an_optimiser_from_before_the_swap_trains_what_we_compute_with(host):
    stock = host.make()
    swapped = copy.deepcopy(stock)
    optimisers = [torch.optim.SGD(owner_in(obj).parameters(), 0.01) for obj in (stock, swapped)]
    vaezoo.swap(swapped)
    for obj, optimiser in zip((stock, swapped), optimisers):
        loss_of(host.round_trip(obj)[1]).backward()
        optimiser.step()
    close(host.round_trip(swapped)[1], host.round_trip(stock)[1], 1e-4)


def pickled(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@both_kinds
@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
@pytest.mark.quick_cases("deepcopy-wan|pickled-kl")
def test_a_copy_computes_on_its_own_weights(host, copied):
    stock, swapped = host.pair()
    before = host.round_trip(swapped)[1]
    loss_of(before).backward()
    twin = copied(swapped)
    with torch.no_grad():
        for weight in (*owner_in(twin).parameters(), *owner_in(stock).parameters()):
            weight.mul_(0.9)
        with through_vaezoo():
            close(host.round_trip(twin)[1], host.round_trip(stock)[1], 1e-4)
        close(host.round_trip(swapped)[1], before, 1e-4)


def test_casts_and_new_weights_are_followed_and_old_weights_are_freed(no_grad):
    stock, swapped = PLAIN.pair()
    PLAIN.round_trip(swapped)
    old = weakref.ref(swapped.decoder.mid.attn_1["q"].weight)
    state = {name: weight.double() * 0.9 for name, weight in stock.state_dict().items()}
    for obj in (stock, swapped):
        obj.load_state_dict(state, assign=True)
    gc.collect()
    assert old() is None
    x = noise(*PICTURE).double()
    with through_vaezoo():
        close(PLAIN.round_trip(swapped, x)[1], PLAIN.round_trip(stock, x)[1], 1e-10)


def test_two_budgeted_passes_share_one_backward_pass_and_a_single_weight_can_be_asked_for():
    found = []
    for obj in PLAIN.pair(max_memory="1MiB"):
        loss = sum(loss_of(obj.decode(noise(1, 4, 12, 12, seed=seed))) for seed in (1, 2))
        (last,) = torch.autograd.grad(loss, obj.decoder.conv_out.weight, retain_graph=True)
        loss.backward()
        found.append(gradients(obj) | {"asked for": last})
    same_gradients(found[1], found[0], 1e-3)


def test_the_budget_holds_and_a_second_swap_changes_it(no_grad):
    stock, swapped = PLAIN.pair(max_memory=1)
    z = noise(1, 4, 48, 48)
    with pytest.raises(vaezoo.BudgetError) as error:
        swapped.decode(z)
    vaezoo.swap(swapped, budget := 2 * error.value.minimum)
    peak, y = peak_memory(lambda: swapped.decoder(z))
    assert peak - y.nbytes <= budget
    close(y, stock.decoder(z), 1e-4)


@both_kinds
@pytest.mark.quick_cases("kl")
def test_under_autocast_the_dtype_is_the_hosts(host, no_grad):
    stock, swapped = host.pair()
    with torch.autocast("cpu", torch.bfloat16), through_vaezoo():
        found, expected = host.round_trip(swapped)[0], host.round_trip(stock)[0]
    assert found.dtype == expected.dtype
    close(found.float(), expected.float(), 0.1)


def test_swapping_draws_no_random_number_and_needs_no_values():
    host = Wan()
    host.model.to("meta", torch.bfloat16)
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        vaezoo.swap(types.SimpleNamespace(vae=host))
    assert torch.equal(state, torch.get_rng_state())
    assert list(inspect.signature(host.model.decoder.forward).parameters) == ["x", "feat_cache", "feat_idx"]


# Forks


class WithGELU(WanDecoder):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.head[1] = nn.GELU()


class WithAnotherEpsilon(WanDecoder):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        for norm in (module for module in self.modules() if isinstance(module, small_hosts.Norm)):
            norm.__class__ = NormWithEpsilon


class NormWithEpsilon(small_hosts.Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * self.gamma


class SharperAttention(small_hosts.Attention):
    def forward(self, x):
        def attend(frames):
            query, key, value = self.to_qkv(self.norm(frames)).chunk(3, 1)
            return self.proj(small_hosts.attention(2 * query, key, value))

        return x + small_hosts.by_frame(attend, x)


def with_hidden_attention():
    host = Wan()
    host.model.decoder.middle[1].__class__ = SharperAttention
    nn.init.zeros_(host.model.decoder.middle[1].proj.weight)
    return host


class Forgetting(WanDecoder):
    def forward(self, x, feat_cache=None, feat_idx=[0]):  # noqa: B006
        if isinstance(feat_cache[0], torch.Tensor):
            feat_cache[0][:, :, 0] = 0  # Only the third chunk has anything there.
        return super().forward(x, feat_cache, feat_idx)


class WithAnArgument(WanDecoder):
    def forward(self, x, feat_cache=None, feat_idx=[0], memory_state=None):  # noqa: B006
        return super().forward(x, feat_cache, feat_idx)


class WithoutAnIndex(WanDecoder):
    def forward(self, x, feat_cache):
        return super().forward(x, feat_cache, [0]), feat_cache


def changed(make, change):
    host = make()
    change(owner_in(host).decoder)
    return host


def wrap_first_layer(decoder):
    decoder.conv_in = nn.ModuleDict({"module": decoder.conv_in})


FORKS = {
    "gelu": (lambda: Wan(decoder=WithGELU), "computes something else"),
    "epsilon": (lambda: Wan(decoder=WithAnotherEpsilon), "computes something else"),
    "attention": (with_hidden_attention, "computes something else"),
    "history": (lambda: Wan(decoder=Forgetting), "computes something else"),
    "argument": (lambda: Wan(decoder=WithAnArgument), "argument memory_state"),
    "demo": (lambda: Wan(decoder=WithoutAnIndex), "feat_cache and feat_idx"),
    "tanh": (lambda: changed(KL, lambda decoder: setattr(decoder, "tanh_out", True)), "computes something else"),
    "last-norm": (lambda: changed(KL, lambda decoder: setattr(decoder.norm_out, "eps", 1e-5)), "epsilon 1e-05"),
    "wrapped": (lambda: changed(KL, wrap_first_layer), "wrapped layers"),
    "layer": (lambda: changed(KL, lambda decoder: decoder.add_module("more", nn.Linear(2, 2))), "surplus tensor"),
    "patched": (lambda: changed(KL, lambda decoder: setattr(decoder, "forward", print)), "Call swap before"),
    "family": (lambda: oracle(least("dc")), "vaezoo.diffusers.swap"),
}


@pytest.mark.parametrize("name", FORKS)
@pytest.mark.quick_cases("gelu|wrapped")
def test_a_fork_is_refused_and_left_as_it_was(name):
    make, words = FORKS[name]
    owner = owner_in(host := make())
    before = [dict(vars(half)) for half in (owner.encoder, owner.decoder)]
    with pytest.raises(vaezoo.UsageError, match=f"{words}.*Nothing was changed"):
        vaezoo.swap(host)
    assert [list(vars(half)) for half in (owner.encoder, owner.decoder)] == list(map(list, before))


def test_what_has_no_halves_or_a_bad_budget_is_refused():
    with pytest.raises(vaezoo.UsageError, match="Linear has no module called encoder or decoder"):
        vaezoo.swap(nn.Linear(2, 2))
    with pytest.raises(vaezoo.UsageError, match="max_memory"):
        vaezoo.swap(KL(), "a lot")


@pytest.mark.slow
def test_a_pipeline_gets_the_swap_in_and_our_own_model_only_the_budget():
    pipe = pipelines.build(pipelines.sd)[0]
    pipe.vae = oracle(small("kl"))
    assert vaezoo.swap(pipe, 1) is pipe
    assert type(pipe.vae) is vaezoo.diffusers.AutoencoderKL
    for vae in (pipe.vae, vaezoo.swap(small("kl"), 1)):
        with pytest.raises(vaezoo.BudgetError), torch.no_grad():
            vae.decode(noise(1, vae.latent_channels, 4, 4))
    assert isinstance(pipe, diffusers.DiffusionPipeline)


# Later changes


def doubled(method):
    return lambda *args: 2 * method(*args)


def patch_class(decoder):
    block = decoder.mid.block_1
    type(block).forward = doubled(type(block).forward)


def add_active_dropout(decoder):
    decoder.middle[0].residual[5].train().p = 0.5


CHANGES = {
    "has a hook": lambda decoder: decoder.mid.register_forward_hook(lambda _, __, y: 2 * y),
    "patched forward": lambda decoder: setattr(decoder.mid, "forward", doubled(decoder.mid.forward)),
    "patched _conv_forward": lambda d: setattr(d.conv_in, "_conv_forward", doubled(d.conv_in._conv_forward)),
    "another padding_mode": lambda decoder: setattr(decoder.conv_in, "padding_mode", "circular"),
    "another tanh_out": lambda decoder: setattr(decoder, "tanh_out", True),
    "conv_out replaced": lambda decoder: setattr(decoder, "conv_out", nn.Sequential(decoder.conv_out, nn.ReLU())),
    "has become a Parametrized": lambda d: parametrize.register_parametrization(d.conv_in, "weight", nn.Tanh()),
    "class Block was patched": patch_class,
    "another p": add_active_dropout,
}


@pytest.mark.parametrize("words", CHANGES)
@pytest.mark.quick_cases("has a hook|padding_mode")
def test_a_later_change_hands_the_work_back_and_says_so_once(words, monkeypatch, no_grad):
    monkeypatch.setattr(small_hosts.Block, "forward", small_hosts.Block.forward)
    host = WAN if words == "another p" else PLAIN
    stock, swapped = host.pair()
    before = host.round_trip(swapped)[1]
    for obj in (stock, swapped):
        CHANGES[words](owner_in(obj).decoder)
    expected = host.round_trip(stock)[1]
    assert (expected - before).abs().max() > 0.01
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            close(host.round_trip(swapped)[1], expected, 1e-4)
    assert all(words in str(warning.message) for warning in said)
    assert len(said) == 1 + ("class" in words)  # The encoder has that class too.


def test_dropout_and_a_hook_from_before_the_swap_count_only_while_they_act(no_grad):
    host, calls = Wan(), []
    dropout = host.model.decoder.middle[0].residual[5]
    dropout.p = 0.5
    handle = host.model.decoder.head[0].register_forward_hook(lambda *_: calls.append(1))
    vaezoo.swap(host)
    assert not calls
    with pytest.warns(RuntimeWarning, match="head.0 has a hook"):
        host.decode(noise(1, 4, 2, 2, 2))
    assert len(calls) == 2
    handle.remove()
    with through_vaezoo():
        host.decode(noise(1, 4, 2, 2, 2))
    dropout.train()
    with pytest.warns(RuntimeWarning, match="drops values"):
        host.decode(noise(1, 4, 2, 2, 2))


class Doubling(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return 2 * output


@pytest.mark.parametrize("hooks_first", [True, False])
def test_hooks_on_a_half_itself_stay_around_us(hooks_first, no_grad):
    host, z = KL(), noise(1, 4, 4, 4)
    expected = host.decode(z)
    if not hooks_first:
        vaezoo.swap(host)
    accelerate.hooks.add_hook_to_module(host.decoder, Doubling())
    host.decoder.register_forward_hook(lambda _, __, y: y + 1)
    vaezoo.swap(host)
    with through_vaezoo():
        close(host.decode(z), 2 * expected + 1, 1e-4)
    accelerate.hooks.remove_hook_from_module(host.decoder)
    with through_vaezoo():
        close(host.decode(z), expected + 1, 1e-4)


def test_calls_that_only_the_host_knows_are_left_to_it(no_grad):
    stock, swapped = PLAIN.pair()
    z = noise(1, 4, 4, 4)
    assert torch.equal(swapped.decoder(z, gain=3), stock.decoder(z, gain=3))
    assert swapped.decoder(z[:0]).shape == stock.decoder(z[:0]).shape
    with pytest.raises(RuntimeError, match="channels"):
        swapped.decoder(z[:, :3])


def test_an_overflow_of_float16_is_the_hosts_to_handle(no_grad):
    _, swapped = PLAIN.pair()
    swapped.decoder.conv_out.weight.mul_(1e5)
    with pytest.warns(RuntimeWarning, match="overflowed float16"):
        assert not swapped.half().decode(noise(1, 4, 4, 4).half()).isfinite().all()


@pytest.mark.slow
@both_kinds
def test_a_compiler_gets_the_hosts_code_unless_there_is_a_budget(host, no_grad):
    stock, swapped = host.pair()
    owner, expected = owner_in(swapped), host.round_trip(stock)[1]
    decoder = owner.decoder
    owner.decoder = torch.compile(decoder, backend="eager", fullgraph=host is PLAIN)
    close(host.round_trip(swapped)[1], expected, 1e-4)
    torch.compiler.reset()
    owner.decoder = torch.compile(decoder, backend="eager")
    vaezoo.swap(swapped, "1GiB")
    z = host.round_trip(stock)[0]
    with through_vaezoo():
        close(host.decode(swapped, z), expected, 1e-4)
