package policyfs

import (
	"os"
	"path/filepath"
	"testing"
)

func TestWatchSeesTheTargetOfADanglingLinkAppear(t *testing.T) {
	for _, link := range []string{MainFile, DropIns} {
		t.Run(link, func(t *testing.T) {
			dir, release := t.TempDir(), filepath.Join(t.TempDir(), "release")
			if err := os.Symlink(filepath.Join(release, link), filepath.Join(dir, link)); err != nil {
				t.Fatal(err)
			}
			watch := NewWatch()
			defer watch.Close()
			if _, err := (Setup{Dir: dir}).read(watch); err == nil {
				t.Fatal("a policy with no main file was read")
			}
			if watch.Blind || watch.Changed() {
				t.Fatal("the watch is in doubt before any change")
			}
			if err := os.Mkdir(release, 0o700); err != nil {
				t.Fatal(err)
			}
			if !watch.Changed() {
				t.Error("the change went unseen")
			}
		})
	}
}
