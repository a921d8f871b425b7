package doctor

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// writable returns path, or the directory above it, that a can change, if any.
func (a Account) writable(path string) string {
	real, _ := filepath.EvalSymlinks(path)
	for _, p := range []string{path, real} {
		childIsSafe := false
		for ; p != "" && p != "/"; p = filepath.Dir(p) {
			info, err := os.Stat(p)
			if err != nil {
				continue
			}
			st := info.Sys().(*syscall.Stat_t)
			_, inGroup := a.Groups[int(st.Gid)]
			open := info.Mode()&0o002 != 0 || inGroup && info.Mode()&0o020 != 0
			if int(st.Uid) == a.UID || open && (!childIsSafe || info.Mode()&fs.ModeSticky == 0) {
				return p
			}
			childIsSafe = true
		}
	}
	return ""
}
