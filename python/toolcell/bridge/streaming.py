"""The text that a streaming caller has seen, over all of the model's turns."""

from toolcell.bridge.fenced import FenceFilter
from toolcell.bridge.steps import Emit, ModelText


class StreamedText:
    """Joins the text of all turns: it is sent before we know whether its turn is the last."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._content: list[str] = []
        self.new_turn(fenced=False, hidden=False)

    def new_turn(self, *, fenced: bool, hidden: bool) -> None:
        self._filter = FenceFilter() if fenced else None
        self._hidden = hidden
        self._blank = ""
        self._begun = False

    def show(self, piece: ModelText) -> bool:
        """Send a piece of this turn's text. Returns whether it is too late to retry the turn."""
        if piece.field != "content":
            self._emit(piece)
        elif self._hidden:
            return False
        else:
            self._add(self._filter.feed(piece.text) if self._filter else piece.text)
        return True

    def release(self, content: str) -> None:
        """Send the text that was held back, now that this turn is known to be the answer."""
        if self._hidden:
            self._add(content)
        elif self._filter:
            self._add(content[self._filter.passed :])

    def append(self, paragraph: str) -> None:
        self.new_turn(fenced=False, hidden=False)
        self._add(paragraph)

    def _add(self, text: str) -> None:
        if not self._begun:
            # Parsers leave a line break or two ahead of a tool call.
            if not text.strip():
                self._blank += text
                return
            text = ("\n\n" if self._content else self._blank) + text
            self._begun = True
        if text:
            self._content.append(text)
            self._emit(ModelText(text))

    @property
    def content(self) -> str:
        return "".join(self._content)
