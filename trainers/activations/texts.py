"""The table of `data=layer`: a corpus whose rows may be plain texts beside other columns, or prompts with no reply."""

from sweeps.core import Example, Examples, Message, digest, read_prompts
from sweeps.data.files.sheets import plain_name
from trainers.activations.corpus import UNANSWERED, CorpusTable


class Texts(CorpusTable):
    """A table of texts to collect activations on. If it has a column `text`, that alone is read, and rows in which it
    is empty are left out and counted."""

    chat: bool = False
    """Read prompts or conversations instead, in any layout, and apply the model's chat template to them. They need no
    reply."""

    def examples(self) -> Examples:
        if self.chat:
            return self._chats()
        header = self.columns.get("text", "text")
        headers = self.headers([header])
        if plain_name(header) not in headers:
            return super().examples()
        other_columns = sorted(headers - {plain_name(header)})
        only_text = {"columns": {"text": header}, "ignore_columns": tuple(other_columns), "skip_bad_rows": True}
        return CorpusTable.examples(self.model_copy(update=only_text))

    def _chats(self) -> Examples:
        examples = []
        for row, conversation in read_prompts(self):
            reply = conversation.reply
            if not reply and row.get("response"):
                reply = Message(role="assistant", content=row.text("response"))
            if reply:
                examples.append(Example.of([*conversation.messages, reply], "texts", conversation.tools))
            else:
                examples.append(Example(conversation.messages, "", UNANSWERED, tools=conversation.tools))
        examples.sort(key=lambda example: (digest(example.messages), example.response))
        return Examples(examples[: self.limit])
