"""The plugin that runs inside a vLLM worker. It has no public interface: use `hsdump serve`."""
