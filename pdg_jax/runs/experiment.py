"""A config once it has been checked: typed settings and a method."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pdg_jax.config import Settings, parse_section, plain_value
from pdg_jax.data.readers.sources import anchored
from pdg_jax.errors import require
from pdg_jax.methods import method_class
from pdg_jax.methods.base import Method


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    method_name: str
    method: Method

    @classmethod
    def parse(cls, config: Any) -> "Experiment":
        """From a `ConfigDict`, or the dictionary that `plain` gives."""
        require(
            hasattr(config, "keys") and "method" in config,
            f"This takes a config, not {config!r:.60}. Make one with pdg_jax.load_config(NAME, overrides).",
        )
        values = config.to_dict() if hasattr(config, "to_dict") else dict(config)
        method = values.pop("method")
        return cls(parse_section(Settings, values), method["name"], parse_method(method))

    def with_backbone(self, name: str) -> "Experiment":
        return self.with_keys({"model.pretrained": name})

    def with_absolute_paths(self) -> "Experiment":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, data=anchored(self.settings.data)))

    def with_keys(self, keys: Mapping[str, Any]) -> "Experiment":
        """With these values, by dotted key."""
        sections: dict[str, Any] = {"method": self.method} | vars(self.settings)
        for key, value in keys.items():
            section, name = key.split(".")
            sections[section] = dataclasses.replace(sections[section], **{name: plain_value(value)})
        method = sections.pop("method")
        return Experiment(Settings(**sections), self.method_name, method)

    def plain(self) -> dict[str, Any]:
        """As JSON would give it back."""
        method = {"name": self.method_name, **dataclasses.asdict(self.method)}
        return json.loads(json.dumps(dataclasses.asdict(self.settings) | {"method": method}))


def parse_method(section: dict[str, Any]) -> Method:
    fields = {name: value for name, value in section.items() if name != "name"}
    return parse_section(method_class(section["name"]), fields, "method.")
