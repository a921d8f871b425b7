package policy

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"
)

func (c *compiler) limits(key Key, g *Grant, keys grantKeys) {
	var ok bool
	if g.Expires, ok = parseMoment(keys.Expires); !ok && c.has(key.With("expires")) {
		c.fail(key.With("expires"), "want a date such as 2031-01-31, or a time with its zone such as 2031-01-31T18:00:00Z")
	}
	if g.MaxUses = *cmp.Or(keys.MaxUses, new(0)); keys.MaxUses != nil && g.MaxUses < 1 {
		c.fail(key.With("max_uses"), "want at least 1")
	}
	rate := "600/m"
	if g.Level == Open {
		rate = "30/m"
	}
	g.Rate = c.rate(key.With("rate"), cmp.Or(keys.Rate, rate))
	var err error
	if g.Timeout, err = time.ParseDuration(cmp.Or(keys.Timeout, "10m")); err != nil || g.Timeout <= 0 {
		c.fail(key.With("timeout"), `want a duration such as "90s", "10m" or "2h"`)
	}
	g.MemoryIsSet = keys.Memory != ""
	if g.Memory = parseSize(cmp.Or(keys.Memory, "2GiB")); g.Memory < 16<<20 {
		c.fail(key.With("memory"), `want a size such as "512MiB" or "2GiB", and at least 16MiB`)
	}
	if g.Scratch = parseSize(cmp.Or(keys.Scratch, "1GiB")); g.Scratch < 1<<20 {
		c.fail(key.With("scratch"), `want a size such as "512MiB" or "2GiB", and at least 1MiB`)
	}
	if g.Pids = *cmp.Or(keys.Pids, new(512)); g.Pids < 1 || g.Pids > 1<<20 {
		c.fail(key.With("pids"), "want 1 to 1048576")
	}
}

// parseMoment takes a date as its first moment in UTC. It refuses a time with
// no zone, which would mean different things on different hosts.
func parseMoment(m moment) (time.Time, bool) {
	if t, ok := m.(time.Time); ok {
		return t, !t.IsZero()
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if t, err := time.Parse(layout, fmt.Sprint(m)); err == nil && !t.IsZero() {
			return t, true
		}
	}
	return time.Time{}, false
}

func (c *compiler) rate(key Key, text string) Rate {
	count, unit, _ := strings.Cut(text, "/")
	n, err := strconv.Atoi(count)
	per := map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour, "d": 24 * time.Hour}[unit]
	if err != nil || n < 1 || per == 0 {
		c.fail(key, `want a count per s, m, h or d, such as "30/m"`)
	}
	return Rate{n, per, text}
}

// parseSize returns bytes, or 0 for what is no size.
func parseSize(text string) int64 {
	number := strings.TrimRight(text, " KMGTiB")
	unit := map[string]float64{
		"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40,
		"KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12,
	}[strings.TrimSpace(text[len(number):])]
	if n, err := strconv.ParseFloat(number, 64); err == nil && n > 0 && n*unit < 1<<60 {
		return int64(n * unit)
	}
	return 0
}
