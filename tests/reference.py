"""Each method written again from its equations, slowly: one row, no cache, the full attention matrix, two passes.

It shares no code with the package, and always runs on the CPU.
"""

import copy
import math
import sys
from contextlib import ExitStack
from unittest import mock

import torch


def ends_in_four_copies(tokens):
    return any(tokens[-4 * size :] == 4 * tokens[-size:] for size in range(1, 9))


class Reference:
    """`rules` maps a method's name to its constants."""

    def __init__(self, model, inputs, image_ids, marker_ids, rules):
        self.model = copy.deepcopy(model).cpu()
        self.model.set_attn_implementation("eager")
        self.text_model = getattr(self.model, "language_model", self.model)
        self.layers = list(self.model.get_decoder().layers)
        self.inputs, self.rules = {name: value.cpu() for name, value in inputs.items()}, rules
        ids = self.inputs["input_ids"][0]
        self.image = torch.isin(ids, torch.tensor(image_ids))
        self.text = ~self.image & ~torch.isin(ids, torch.tensor(marker_ids))
        self.last = len(ids) - 1
        self.directions = self.sinks = None
        self.masses, self.sensitivities = {}, {}

    def generate(self, count, banned=()):
        """Greedy tokens, and for each its logits, sensitivity and strength."""
        tokens, steps = [], []
        for step in self.follow(tokens):
            steps.append(step)
            tokens.append(int(step["logits"].index_fill(0, torch.tensor(banned, dtype=torch.long), -math.inf).argmax()))
            if len(tokens) == count:
                return tokens, {name: torch.stack([each[name] for each in steps]) for name in step}

    def score(self, tokens):
        steps = [step for _, step in zip(tokens, self.follow(tokens), strict=False)]
        return {name: torch.stack([each[name] for each in steps]) for name in steps[0]}

    def follow(self, tokens):
        rules = self.rules
        logits, states = self.seeing([], [0.0])
        blind, blind_states = self.run(self.text_model, self.blind_inputs([]))
        if "vista" in rules:
            self.directions = [ours[-1] - theirs[-1] for ours, theirs in zip(states, blind_states, strict=True)]
        if rules.get("savae", {}).get("beta"):
            lens = torch.stack([self.model.lm_head(state).argmax(-1) for state in states])
            self.sinks = torch.isin(lens, rules["savae"]["sink_vocabulary"]).sum(0) >= rules["savae"]["tau"]
        self.fits = self.verified(rules["verify"]) if "verify" in rules else {}
        smoothed = rules["tlvs"]["lambda_min"] if "tlvs" in rules else 0.0
        smoothed, strength = self.gate(logits, blind, smoothed)
        strengths = [strength]
        while True:
            so_far = tokens[: len(strengths) - 1]
            logits, states = self.seeing(so_far, strengths)
            blind = self.run(self.text_model, self.blind_inputs(so_far))[0]
            yield {
                "logits": self.edited(logits, blind, states, so_far),
                "raw": logits,
                "blind": blind,
                "sensitivity": self.divergence(logits, blind),
                "strength": torch.tensor(strengths[-1]),
            }
            smoothed, strength = self.gate(logits, blind, smoothed)
            strengths.append(strength)

    def verified(self, rule):
        """Each word in a whole pass of its own."""
        survey, cue = rule["survey"], rule["cue"]
        wanted = sum(
            self.run(self.model, self.continued(self.inputs, survey[:end]))[0][rule["checkable"]].softmax(-1)
            for end in range(len(cue), len(survey) + 1)
        )
        fits = dict.fromkeys(rule["checkable"], 0.0)
        for _, word in sorted(zip(wanted.tolist(), rule["checkable"], strict=True))[-rule["words"] :]:
            state = self.run(self.model, self.continued(self.inputs, [*cue, word]))[1][1][-1]
            fits[word] = float(state @ rule["weights"][:-1] / state.norm() + rule["weights"][-1])
        return fits

    def risk(self, tokens):
        rule = self.rules["monitor"]
        self.seeing(tokens[:-1], [0.0])
        odds = {
            layer: (mass.clamp(1e-4, 1 - 1e-4) / (1 - mass.clamp(1e-4, 1 - 1e-4))).log()
            for layer, mass in self.masses.items()
        }

        def probed(part, step):
            return sum(
                rule["heads"][part, layer] @ (each[:, step] - each[:, : step + 1].mean(1))
                for layer, each in odds.items()
            )

        risks = []
        for token in tokens:
            step = tokens.index(token)
            score = probed(0, step) + (probed(1, step + 1) if step + 1 < len(tokens) else 0)
            risks.append(
                torch.sigmoid(score + rule["position"] * math.log(1 + step) + rule["bias"]) * rule["content"][token]
            )
        return torch.stack(risks)

    def divergence(self, logits, blind):
        temperature = self.rules.get("tlvs", {}).get("temperature", 1.0)
        p, q = ((each.double() / temperature).softmax(-1) for each in (logits, blind))
        return (p * (p / q).log()).sum().float()

    def gate(self, logits, blind, smoothed):
        if not (rule := self.rules.get("tlvs")):
            return 0.0, 0.0
        z = (float(self.divergence(logits, blind)) - rule["mu"]) / (rule["sigma"] + 1e-6)
        target = rule["lambda_min"] + (rule["lambda_max"] - rule["lambda_min"]) / (1 + math.exp(2.25 - z))
        smoothed = rule["ema"] * smoothed + (1 - rule["ema"]) * target
        first, second = sorted(logits.tolist(), reverse=True)[:2]
        return smoothed, min(smoothed, rule["cap"] / (1 + math.exp(second - first)))

    def edited(self, logits, blind, states, tokens):
        rules, seeing = self.rules, logits.log_softmax(-1)
        plausible = seeing.exp() >= 0.1 * seeing.exp().max()
        if rule := rules.get("pai"):
            blind = blind.log_softmax(-1)
            return (rule["gamma"] * (seeing - blind) + blind).masked_fill(~plausible, -math.inf)
        if rule := rules.get("verify"):
            scores = {token: float(logits[token]) for token in logits.topk(20).indices.tolist() if plausible[token]}
            for token in scores.keys() & self.fits.keys():
                scores[token] += rule["strength"] * min(self.fits[token] - 0.5, 0 if token in tokens else 2)
            shift, logits = logits.max() - max(scores.values()), logits.clone()
            for token, score in scores.items():
                logits[token] = score + shift
            return logits
        if rule := rules.get("stop"):  # every token ends a sentence, from the second on
            count = len(tokens)
            self.sensitivities[count] = float(self.divergence(logits, blind))
            if ends_in_four_copies([*tokens, int(logits.argmax())]):
                logits = logits.index_fill(0, logits.argmax(), logits.max() - 30)
            sentence = [self.sensitivities[step] for step in range(count - 1 if count > 2 else 0, count)]
            if count >= 2 and count > rule["patience"] * math.sqrt(sum(sentence) / len(sentence)):
                return logits.index_fill(0, torch.tensor(2), logits.max() + 30)
        if (rule := rules.get("contrast")) and "words" in rule:
            words, logits = [token for token in plausible.nonzero()[:, 0] if rule["words"][token]], logits.clone()
            scores = [seeing[token] + rule["gamma"] * (seeing - blind.log_softmax(-1))[token] for token in words]
            best = max((float(logits[token]) for token in words), default=0)
            for token, score in zip(words, scores, strict=True):
                logits[token] = best + score - max(scores)
            return logits
        if rule := rules.get("contrast"):
            return (seeing + rule["gamma"] * (seeing - blind.log_softmax(-1))).masked_fill(~plausible, -math.inf)
        if rule := rules.get("vcd"):
            noised = self.run(self.model, self.continued(self.inputs | {"pixel_values": rule["pixels"]}, tokens))[0]
            return ((1 + rule["alpha"]) * logits - rule["alpha"] * noised).masked_fill(~plausible, -math.inf)
        if rule := rules.get("vista"):
            decoder = self.model.get_decoder()
            norm = getattr(decoder, "norm", None) or decoder.embedding_norm
            lenses = [self.text_model.lm_head(norm(states[layer][-1])) for layer in rule["layers"]]
            return (1 - rule["mix"]) * logits + rule["mix"] * torch.stack(lenses).mean(0)
        return logits

    def continued(self, inputs, tokens):
        inputs, added = dict(inputs), torch.tensor([tokens], dtype=torch.long)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], added], dim=1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            kind = int(self.model.config.model_type == "paligemma")
            inputs[name] = torch.cat([inputs[name], torch.full_like(added, kind)], dim=1)
        return inputs

    def blind_inputs(self, tokens):
        names = self.inputs.keys() & {"input_ids", "token_type_ids"}
        inputs = self.continued({name: self.inputs[name][:, self.text] for name in names}, tokens)
        return inputs | {"position_ids": torch.arange(inputs["input_ids"].shape[1])[None]}

    @torch.no_grad()
    def run(self, model, inputs):
        states = []
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: states.append(output[0])))
            return model(**inputs, use_cache=False).logits[0, -1], states

    def seeing(self, tokens, strengths):
        attentions = {layer.self_attn: i for i, layer in enumerate(self.layers) if hasattr(layer, "self_attn")}
        source = sys.modules[type(next(iter(attentions))).__module__]
        stock = source.eager_attention_forward

        def attention(module, *args, **kwargs):
            return (
                self.attention(attentions[module], *args, **kwargs)
                if module in attentions
                else stock(module, *args, **kwargs)
            )

        with mock.patch.object(source, "eager_attention_forward", attention), ExitStack() as stack:
            for index, layer in enumerate(self.layers):
                if "tlvs" in self.rules and 0 < index < len(self.layers) - 1:
                    stack.enter_context(layer.register_forward_hook(self.steering(index, strengths)))
                if "steer" in self.rules and 0 < index < len(self.layers) - 1:
                    stack.enter_context(layer.register_forward_hook(self.shifting(index)))
                if self.directions:
                    mlp = getattr(layer, "mlp", None) or layer.feed_forward
                    stack.enter_context(mlp.register_forward_hook(self.turning(index)))
            return self.run(self.model, self.continued(self.inputs, tokens))

    def steering(self, layer, strengths):
        def hook(_, __, output):
            for step, strength in enumerate(strengths):
                output[0, self.last + step] += strength * self.rules["tlvs"]["vectors"][layer]

        return hook

    def shifting(self, layer):
        def hook(_, __, output):
            output[0, self.last :] += self.rules["steer"]["strength"] * self.rules["steer"]["vectors"][layer]

        return hook

    def turning(self, layer):
        def hook(_, __, output):
            v = self.directions[layer]
            for x in output[0, self.last :]:
                amount = self.rules["vista"]["strength"] * (1 + max(0.0, torch.cosine_similarity(x, -v, dim=0)))
                turned = x / x.norm() + amount * (v / v.norm() if v.norm() > 1e-3 else 0)
                x.copy_(turned / turned.norm() * x.norm())

        return hook

    def attention(self, layer, query, key, value, attention_mask, scaling, softcap=None, **_):
        heads = query.shape[1]
        key, value = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (key, value))
        scores = query @ key.transpose(2, 3) * scaling
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        before, image = scores[0, :, self.last :].abs(), self.image.nonzero()[:, 0]
        for head in range(heads):
            bonus = torch.zeros_like(before[0])
            for name in ("savae", "devils"):
                if (layer, head) in self.rules.get(name, {}).get("heads", ()):
                    bonus += self.rules[name]["alpha"] * before.mean(0)
            if "gains" in self.rules:
                bonus += self.rules["gains"]["values"][layer, head] * before.mean(0)
            if self.sinks is not None:
                bonus[:, self.sinks.nonzero()[:, 0]] *= 1 - self.rules["savae"]["beta"]
            if layer in self.rules.get("pai", {}).get("layers", ()):
                bonus += self.rules["pai"]["alpha"] * before[head]
            scores[0, head, self.last :, image] += bonus[:, image]
        weights = (scores + attention_mask if attention_mask is not None else scores).softmax(-1)
        self.masses[layer] = weights[0, :, self.last :][..., image].sum(-1)
        return (weights @ value).transpose(1, 2).contiguous(), weights
