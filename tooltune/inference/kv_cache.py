"""A cache of keys and values whose rows can leave and join, for models with only full attention."""

import torch
from torch.nn.functional import pad
from transformers import DynamicLayer, PreTrainedConfig, PreTrainedModel


def only_full_attention(config: PreTrainedConfig) -> bool:
    """Whether padding may stand anywhere in a row, and the cache is nothing but keys and values."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    plain = set(kinds) == {"full_attention"} if kinds else not getattr(config, "sliding_window", None)
    return plain and getattr(config, "rope_parameters", None) is not None and not hasattr(config, "auto_map")


def token_bytes(model: PreTrainedModel) -> int:
    """The size of one token's keys and values, in all layers."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * size * model.dtype.itemsize


class GrowingLayer(DynamicLayer):
    """Writes into spare room. The stock layer copies the whole cache for every token."""

    keys: torch.Tensor
    values: torch.Tensor
    _room: tuple[torch.Tensor, torch.Tensor] | None = None

    @classmethod
    def of_zeros(cls, like: torch.Tensor, rows: int, length: int, room: int) -> "GrowingLayer":
        """A layer to be filled in. `like` is a result of `states`, and `room` the length that it will soon have."""
        layer = cls()
        shape = like[:1].expand(rows, -1, -1, -1)
        layer._room = (_with_room(shape, room), _with_room(shape, room))
        layer.keys = layer._room[0][:, :, :length].zero_()
        layer.values = layer._room[1][:, :, :length].zero_()
        layer.is_initialized = True
        return layer

    def states(self, row: int, columns: torch.Tensor) -> torch.Tensor:
        """The row's keys and values at these places, one above the other."""
        return torch.stack([self.keys[row][:, columns], self.values[row][:, columns]])

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if self._room is None or self._room[0].shape[2] < end or len(self._room[0]) != len(keys):
            self._room = (_with_room(keys, end), _with_room(values, end))
            if start:  # One cached row may serve as the prefix of all.
                self._room[0][:, :, :start] = self.keys
                self._room[1][:, :, :start] = self.values
        key_room, value_room = self._room
        key_room[:, :, start:end] = keys
        value_room[:, :, start:end] = values
        self.keys = key_room[:, :, :end]
        self.values = value_room[:, :, :end]
        self.is_initialized = True
        return self.keys, self.values

    def drop_rows(self, holes: torch.Tensor, fillers: torch.Tensor, count: int) -> None:
        """Moves the rows `fillers` into the places `holes`, and keeps the first `count`. It reads no value back."""
        assert self._room is not None
        for states in (self.keys, self.values):
            states[holes] = states[fillers]
        self._room = (self._room[0][:count], self._room[1][:count])
        self.keys = self.keys[:count]
        self.values = self.values[:count]

    def drop_columns(self, count: int) -> None:
        """Forgets the first `count` places of every row."""
        assert self._room is not None
        self._room = (self._room[0][:, :, count:], self._room[1][:, :, count:])
        self.keys = self.keys[:, :, count:]
        self.values = self.values[:, :, count:]

    def add_rows(self, other: "GrowingLayer") -> None:
        self.keys = stacked(self.keys, other.keys, dimension=2)
        self.values = stacked(self.values, other.values, dimension=2)
        self._room = (self.keys, self.values)


def stacked(upper: torch.Tensor, lower: torch.Tensor, dimension: int) -> torch.Tensor:
    """The rows of both. Those that are shorter in `dimension` get zeros at its start."""
    width = max(upper.shape[dimension], lower.shape[dimension])
    later_dimensions = [0, 0] * (upper.dim() - dimension - 1)
    return torch.cat([pad(rows, [*later_dimensions, width - rows.shape[dimension], 0]) for rows in (upper, lower)])


def _with_room(like: torch.Tensor, length: int) -> torch.Tensor:
    rows, heads, _, size = like.shape
    return like.new_empty(rows, heads, length + max(96, length // 4), size)
