"""The config file: its schema, and errors that name the key and the fix."""

from reweigh.streams.config.ensemble import INTERNAL_TOPICS, Config
from reweigh.streams.config.loading import load_config
from reweigh.streams.config.logins import TlsSettings
from reweigh.streams.config.records import EventSettings, LabelFields, Silence

__all__ = ["INTERNAL_TOPICS", "Config", "EventSettings", "LabelFields", "Silence", "TlsSettings", "load_config"]
