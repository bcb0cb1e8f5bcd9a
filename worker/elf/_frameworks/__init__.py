"""What the adapters to Transformers and Lightning share. Like them, it uses only elf's public interface."""
