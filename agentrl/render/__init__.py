"""Episodes and curves as HTML and SVG that need no JavaScript. Notebooks and the viewer show the same markup."""

from agentrl.render.curves import chart_html, curves_html
from agentrl.render.episode import GroupMember, episode_html, group_html
from agentrl.render.markup import standalone

__all__ = ["GroupMember", "chart_html", "curves_html", "episode_html", "group_html", "standalone"]
