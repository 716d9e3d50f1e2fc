"""Taking one sample through part of a stock pipeline. `stages.cut.run` explains how."""
