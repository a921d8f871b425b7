package integration

import (
	"regexp"
	"strings"
	"testing"

	"abadge-sandbox/internal/wire"
)

// withMount is a call that runs script with the mount's path as $1.
func withMount(id, script string) args {
	return args{"command": "sh", "args": []string{"-c", script, "sh", "{{mount:" + id + "}}"}, "mountIds": []string{id}}
}

func TestMounts(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		m := call[wire.Mount](c, "mount_secret", args{"itemId": "token", "filename": "key.pem", "purpose": "sign"})
		if !regexp.MustCompile(`^[0-9a-f]{32}$`).MatchString(m.MountID) || m.Permissions != "0600" || m.ExpiresIn != "5 minutes" {
			t.Errorf("mount: %+v", m)
		}
		c.exits(0, withMount(m.MountID, fileHolds("$1", canary)+` && test "${1##*/} $(stat -c %a $1) $ABADGE_SECRET" = "key.pem 600 "`))
		c.exits(0, shell(`test -z "$(ls -A /run/secrets)"`))
		c.refused(wire.MountNotFound, "use_secret", shell("cat {{mount:"+m.MountID+"}}"))
		h.assertOnNoDisk(canary)

		h.adminWith("rotated", "item", "update", "token").ok()
		c.exits(0, withMount(m.MountID, fileHolds("$1", "rotated")))

		// The command can neither move the file nor link to it, so release really removes it.
		watcher := c.run(withMount(m.MountID, `! mv $1 $1.x && ! ln $1 /tmp/x && { sleep 3600 & while test -e $1; do sleep 0.05; done; exit 4; }`).with(args{"background": true}))
		h.awaitRunning(sleeperLine)
		if r := call[wire.Released](c, "release_mount", args{"mountId": m.MountID}); !r.Released || r.MountID != m.MountID {
			t.Errorf("release: %+v", r)
		}
		if r := c.wait(watcher); r.Status != wire.Exited || *r.ExitCode != 4 {
			t.Errorf("the watcher: %+v", r)
		}
		c.refused(wire.MountNotFound, "use_secret", withMount(m.MountID, "true"))
		c.refused(wire.MountNotFound, "release_mount", args{"mountId": m.MountID})
		if rows := h.audit("--event", "mount.release", "--result", "allowed"); len(rows) != 1 || rows[0].Meta.MountID != m.MountID {
			t.Errorf("the release's row: %+v", rows)
		}
	})
}

func TestMountLimits(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	for _, name := range []string{"../x", "a/b", "..", "a\nb", strings.Repeat("x", 256)} {
		c.refused(wire.ValidationError, "mount_secret", args{"itemId": "token", "filename": name})
	}
	c.refused(wire.FieldNotFound, "mount_secret", args{"itemId": "token", "field": "other"})
	var last wire.Mount
	for range 64 {
		last = call[wire.Mount](c, "mount_secret", args{"itemId": "token"})
	}
	if r := c.refused(wire.RateLimited, "mount_secret", args{"itemId": "token"}); !strings.Contains(r.Message, "64") {
		t.Errorf("the refusal names no limit: %s", r.Message)
	}
	h.setPolicy(open(`delivery = ["env"]`))
	c.refused(wire.MountNotFound, "use_secret", withMount(last.MountID, "true"))
	c.refused(wire.PermissionDenied, "mount_secret", args{"itemId": "token"})
	eventually(t, "the mounts are gone", func() bool { return h.status().Load.Mounts == 0 })
}
