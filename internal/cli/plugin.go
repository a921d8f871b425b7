package cli

import (
	"maps"
	"slices"
	"strings"

	"abadge-sandbox/internal/policy"
)

type checkedPlugin struct {
	Name    string   `json:"name"`
	Agent   string   `json:"agent"`
	Item    string   `json:"item"`
	Enabled bool     `json:"enabled"`
	Tools   []string `json:"tools"`
}

func (r *checkReport) fillPlugins(e examined) {
	for _, name := range slices.Sorted(maps.Keys(e.Plugins)) {
		p := e.Plugins[name]
		if _, ok := e.find(p.Target); !ok && p.Under == nil {
			r.Warnings = append(r.Warnings, e.Problem(policy.Key{"plugin", name, "item"}, "there is no such item"))
		}
		r.Plugins = append(r.Plugins, checkedPlugin{name, p.Agent.Name, p.Target.String(), p.Enabled, p.Tools})
	}
}

func pluginRows(plugins []checkedPlugin) [][]string {
	rows := [][]string{{"PLUGIN", "AGENT", "ITEM", "ENABLED", "TOOLS"}}
	for _, p := range plugins {
		rows = append(rows, []string{p.Name, p.Agent, p.Item, yesNo(p.Enabled), strings.Join(p.Tools, " ")})
	}
	return rows
}
