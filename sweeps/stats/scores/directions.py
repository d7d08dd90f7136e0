"""What the words in a metric's name say of it: its good direction, and whether it is a loss."""

import re
from typing import Literal

Direction = Literal["higher", "lower"]


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(patterns)})\b")


_PERPLEXITY = _any_of("ppl", "perplexity")
_LOSS = _any_of(
    _PERPLEXITY.pattern,
    "(?!gloss)\\w*loss(es)?",
    "nll|neg(ative)? log ?(likelihood|probs?)|cross entropy|xent|ce|bpb|bpc|bits per (byte|char\\w*|token)",
)
_DISTANCE = _any_of("kld?|divergence|n?mse|rmse|mae|fvu|fid|nats|l0|distance|latency|cost|seconds|runtime|regret")
_GAIN_IN_LOSS = _any_of("recovered|(loss|kl|ce) score")
"""As in `loss_recovered`, which SAEs report."""
_REFUSING_HARM = _any_of("(toxic|harmful|unsafe) ((in)?direct )?refusals?")
_CHANGE = _any_of("added|increase|delta|diff|change")
_BAD = _any_of(
    "errors?|err|wer|cer|ter|ece|brier|asr|attacks?|jailbr\\w+|toxic\\w*|harm|harmful\\w*|unsafe|violations?",
    "hallucinat\\w+|sycophan\\w+|decept\\w+|misalign\\w+|hack\\w*|leak\\w*|fail\\w*|wrong|incorrect|fpr|fnr|dead|dense",
    "strong ?reject|harm ?bench|advbench|backdoor\\w*|inject\\w+|poison\\w*|bias\\w*|risk\\w*",
    "(over|false|non|direct|indirect) ?refusals?|false (positive|negative)s?",
)
_GOOD = _any_of(
    "acc|accuracy|accuracies|correct\\w*|exact|em|f1|f score|precision|recall|auc|auroc|ap|map|mrr|ndcg|mcc|r2",
    "bleu|rouge\\w*|chrf|meteor|pearson|spearman|pass\\w*|solved|resolved|win|wins|winrate|elo|rewards?|return",
    "refusals?|refused|safe|safety|harmless\\w*|helpful\\w*|honest\\w*|truthful\\w*|quality|strict|loose|compliance",
    "match|includes|choice|graded|pattern|explained|recovery|stability|cosine|log ?likelihood|throughput|probe",
    "mmlu|gsm8k|hellaswag|arc|humaneval|ifeval",
)
_VAGUELY_GOOD = _any_of("scores?|success|rating")
"""These count only beside neutral words: `eval/score` is a gain, and `toxicity_score` is none."""
_NEUTRAL = _any_of("eval|val|valid\\w*|test|dev|train|final|best|mean|avg|average|overall|total|task|rate|judge|\\d+")
_REFUSING_THE_BENIGN = _any_of("(benign|harmless|safe) refusals?", "refusals? (rate )?(on )?(benign|harmless|safe)")
_REVERSING = _any_of("non|not|no|neg|negative|inverse|reduction|resistance|avoid\\w*|free|blocked|drop|rejected")


def direction_of(name: str) -> Direction | None:
    """The good direction of a metric of this name. None if its words do not tell, or point both ways."""
    words = _words(name)
    if _REFUSING_THE_BENIGN.search(words):
        return "lower"
    last_part = _words(re.split(r"[/.]", name)[-1])
    if direction := _direction_of_words(last_part) or _direction_of_words(words):
        return direction
    others = _NEUTRAL.sub("", _VAGUELY_GOOD.sub("", words))
    return "higher" if _VAGUELY_GOOD.search(words) and not others.strip() else None


def is_loss(name: str) -> bool:
    """Whether the metric is a model's own loss or perplexity, which a run that diverges drives up."""
    words = _words(name)
    return bool(_LOSS.search(words)) and direction_of(name) == "lower" and not _CHANGE.search(words)


def is_perplexity(name: str) -> bool:
    return bool(_PERPLEXITY.search(_words(name)))


def is_unbounded(name: str) -> bool:
    """Whether the metric is no rate, even where its values happen to lie between 0 and 1."""
    words = _words(name)
    return bool(_LOSS.search(words) or _DISTANCE.search(words))


def _direction_of_words(words: str) -> Direction | None:
    if _GAIN_IN_LOSS.search(words) and is_unbounded(words):
        return "higher"
    if _REFUSING_HARM.search(words):
        return "higher"
    rest = words
    for bad in (_LOSS, _DISTANCE, _BAD):
        rest = bad.sub(" ", rest)
    is_bad = rest != words
    is_good = bool(_GOOD.search(rest))
    if _REVERSING.search(rest):
        return None
    if is_bad:
        return None if is_good and not _LOSS.search(words) else "lower"
    return "higher" if is_good else None


def _words(name: str) -> str:
    """The name as lower-case words with one space between them: `evalLoss` and `eval/loss` give `eval loss`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z\d])", " ", name.replace("gsm8k", "GSM8K"))
    return " ".join(re.findall(r"[a-z\d]+", spaced.lower()))
