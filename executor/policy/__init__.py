"""Policy files and the gate."""
