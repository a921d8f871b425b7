package integration

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"filippo.io/age"
)

// ageKey returns a public key, and the file of its identity as Windows saves it.
func ageKey(h *host) (recipient, identityFile string) {
	key, err := age.GenerateX25519Identity()
	must(h.t, err)
	return key.Recipient().String(), h.ownerFile("identity", fmt.Sprintf("\ufeff# a comment\r\n\r\n %s \r\n", key))
}

// holdsValue is a call that exits 0 only if the item "token" is value.
func holdsValue(value string) args {
	return shell(fmt.Sprintf(`printf %%s "$ABADGE_SECRET" | sha256sum | grep -q %x`, sha256.Sum256([]byte(value))))
}

// wholeItems returns the labels in the store, having checked that each decrypts.
func wholeItems(h *host) string {
	h.t.Helper()
	var labels []string
	for _, it := range decode[[]struct{ Label, Kind string }](h.t, h.admin("item", "list", "--json").ok()) {
		if it.Kind == "" {
			h.t.Fatalf("%s cannot be decrypted", it.Label)
		}
		labels = append(labels, it.Label)
	}
	return strings.Join(labels, " ")
}

func stateFile(h *host, name string) []byte {
	h.t.Helper()
	data, err := os.ReadFile(filepath.Join(h.home, "state", name))
	must(h.t, err)
	return data
}

func TestBackupMovesAStoreToAnotherHost(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		policy := grant("g", "open", "token", "max_uses = 2")
		h.serve(policy).exits(0, holdsValue(canary))
		recipient, identity := ageKey(h)
		file := h.home + "/backup.age"
		var writers sync.WaitGroup
		writers.Go(func() {
			for i := range 5 {
				h.adminWith("x", "item", "add", fmt.Sprint("busy/", i))
			}
		})
		h.admin("backup", "--recipient", recipient, file).ok()
		writers.Wait()
		sealed, err := os.ReadFile(file)
		must(t, err)
		if info, _ := os.Stat(file); info.Mode() != 0o600 || bytes.Contains(sealed, []byte("SQLite")) {
			t.Errorf("the backup has mode %v, or is not encrypted", info.Mode())
		}
		h.admin("restore", "--overwrite", "--identity", identity, file).fails(1, "stop the daemon")

		other := emptyHost(t, h.mode)
		key, err := os.ReadFile(identity)
		must(t, err)
		other.adminWith(string(sealed), "restore", "--identity", other.ownerFile("identity", string(key)), "-").ok()
		wholeItems(other)
		other.admin("audit", "verify").ok()
		other.setPolicy(policy)
		other.start()
		c := other.connect()
		c.exits(0, holdsValue(canary))
		if _, refusal := c.try("use_secret", shell("true")); refusal == nil {
			t.Error("the restored host forgot the first use of the grant")
		}
	})
}

func TestRestoreKeepsTheLogAndTheLock(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("token", canary)
	file := h.home + "/backup.age"
	h.adminWith("correct horse\r\n", "backup", "--passphrase", file).ok()
	h.addItem("later", "x")
	h.admin("lock").ok()
	before := len(h.audit())

	h.adminWith("correct horse", "restore", "--overwrite", file).ok()
	if got := wholeItems(h); got != "token" {
		t.Errorf("restored %q", got)
	}
	if rows := h.audit(); len(rows) != before+1 || rows[before].Event != "store.restore" {
		t.Errorf("want the %d rows from before, then the restore; got %+v", before, rows)
	}
	if h.start(); !h.status().Locked {
		t.Error("the restore undid the lock")
	}
}

func TestBackupAndRestoreRefuseBadInput(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	recipient, identity := ageKey(h)
	file := h.home + "/backup.age"
	h.addItem("token", canary)
	h.admin("backup", "--recipient", recipient, file).ok()
	h.addItem("later", "x")
	good, err := os.ReadFile(file)
	must(t, err)

	h.admin("backup", file).fails(1, "--recipient or --passphrase")
	h.admin("backup", "--recipient", canary, file).fails(1, "age public key")
	h.admin("backup", "--passphrase", file).fails(1, "not empty")
	h.admin("backup", "--recipient", recipient, h.home).fails(1, "not a regular file")
	leftovers, _ := filepath.Glob(h.home + "/.backup*")
	if now, _ := os.ReadFile(file); !bytes.Equal(now, good) || len(leftovers) > 0 {
		t.Errorf("a failed backup changed the earlier one, or left %v", leftovers)
	}

	to, err := age.ParseX25519Recipient(recipient)
	must(t, err)
	archive := func(files ...string) []byte {
		var b bytes.Buffer
		sealed, err := age.Encrypt(&b, to)
		must(t, err)
		w := tar.NewWriter(sealed)
		for _, name := range files {
			data := []byte("not the right thing")
			if name == "items.db" {
				data = stateFile(h, name)
			}
			must(t, w.WriteHeader(&tar.Header{Name: name, Size: int64(len(data))}))
			_, err = io.Copy(w, bytes.NewReader(data))
			must(t, err)
		}
		must(t, w.Close())
		must(t, sealed.Close())
		return b.Bytes()
	}
	flipped := bytes.Clone(good)
	flipped[len(good)/2] ^= 1
	for message, contents := range map[string][][]byte{
		"not a backup":         {nil, []byte(canary + "\n")},
		"cannot unpack":        {good[:len(good)-1], good[:len(good)/2], flipped},
		"does not know":        {archive("../policy.toml")},
		"no store":             {archive("key")},
		"not this store's key": {archive("items.db", "key"), archive("items.db")},
	} {
		for _, content := range contents {
			h.admin("restore", "--overwrite", "--identity", identity, h.ownerFile("bad.age", string(content))).fails(1, message)
		}
	}
	h.admin("restore", "--identity", identity, file).fails(1, "--overwrite")
	h.adminWith("guess", "restore", "--overwrite", file).fails(1, "does not open")
	h.admin("restore", "--overwrite", "--identity", h.ownerFile("bad-key", canary), file).fails(1, "identity file")
	if got := wholeItems(h); got != "later token" {
		t.Errorf("failed restores left %q", got)
	}

	h.write(h.home+"/state/items.db", strings.Repeat("garbage", 1000), h.ownerUID, 0o644)
	h.admin("restore", "--overwrite", "--identity", identity, file).fails(1, "move that file away")
	must(t, os.Remove(h.home+"/state/items.db"))
	h.admin("restore", "--identity", identity, file).ok()
	if got := wholeItems(h); got != "token" {
		t.Errorf("restored %q", got)
	}
}

func TestRekey(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("ci/other", "x")
	h.serve(grant("g", "open", "token"))
	h.admin("rekey").fails(1, "stop the daemon")
	h.stop()
	oldKey, oldItems := stateFile(h, "key"), stateFile(h, "items.db")
	h.admin("rekey").ok()
	if bytes.Contains(stateFile(h, "key"), bytes.TrimSpace(oldKey)) {
		t.Error("the old key is still in the key file")
	}
	// Each age file has its own ephemeral share, so none of the old ones may remain.
	olds := bytes.Split(oldItems, []byte("-> X25519 "))[1:]
	if len(olds) != 4 {
		t.Fatalf("want 2 profile keys and 2 items in the old file, got %d", len(olds))
	}
	for _, old := range olds {
		if bytes.Contains(stateFile(h, "items.db"), old[:43]) {
			t.Error("something that the old key opens is still in the file")
		}
	}

	h.adminWith("first", "rekey", "--passphrase").ok()
	if _, err := os.Stat(h.home + "/state/key"); err == nil {
		t.Error("a store with a passphrase still has a key file")
	}
	first, second := h.ownerFile("first", "first\n"), h.ownerFile("second", "second\n")
	recipient, identity := ageKey(h)
	h.admin("backup", "--recipient", recipient, h.home+"/backup.age").ok()
	h.adminWith("second", "rekey", "--passphrase-file", second).fails(1, "wrong passphrase")
	h.adminWith("second", "rekey", "--passphrase-file", first).ok()
	h.start()
	h.adminWith("second", "unlock").ok()
	h.connect().exits(0, holdsValue(canary))
	h.stop()

	restore := []string{"restore", "--overwrite", "--identity", identity, h.home + "/backup.age", "--passphrase-file"}
	h.admin(append(restore, second)...).fails(1, "wrong passphrase")
	h.admin(append(restore, first)...).ok()
	h.admin("rekey", "--key-file", "--passphrase-file", first).ok()
	if got := wholeItems(h); got != "other token" {
		t.Errorf("got %q", got)
	}
}

// TestInterruptedKeyChanges has strace kill the command, or fill the disk, at
// the first call that changes a file, then at the second, and so on to the end.
func TestInterruptedKeyChanges(t *testing.T) {
	t.Parallel()
	strace := needProgram(t, "strace")
	for _, command := range []string{"rekey", "restore"} {
		for _, fault := range []string{"signal=KILL", "error=ENOSPC"} {
			t.Run(command+"/"+fault, func(t *testing.T) {
				t.Parallel()
				h := newHost(t, singleUser)
				recipient, identity := ageKey(h)
				h.addItem("token", canary)
				h.admin("backup", "--recipient", recipient, h.home+"/backup.age").ok()
				h.admin("rekey").ok()
				h.addItem("ci/later", "x")
				argv, after := []string{binary, "rekey"}, "later token"
				if command == "restore" {
					argv, after = []string{binary, "restore", "--overwrite", "--identity", identity, h.home + "/backup.age"}, "token"
				}
				h.execute(h.command(h.ownerUID, "cp", "-a", h.home+"/state", h.home+"/before")).ok()
				// strace counts each system call by itself.
				for _, syscall := range []string{"fsync", "/^renameat", "pwrite64"} {
					step := 1
					if syscall == "pwrite64" {
						step = 5
					}
					n := 1
					for ; ; n += step {
						h.execute(h.command(h.ownerUID, "sh", "-c", `cd "$0" && rm -r state && cp -a before state`, h.home)).ok()
						r := h.execute(h.command(h.ownerUID, strace, append([]string{
							"-f", "-qq", "-e", "trace=" + syscall, "-e", fmt.Sprintf("inject=%s:%s:when=%d", syscall, fault, n)}, argv...)...))
						if got := wholeItems(h); got != after && (got != "later token" || r.code == 0) {
							t.Fatalf("%s %d: exit %d, and the store has %q", syscall, n, r.code, got)
						}
						if r.code == 0 && !strings.Contains(r.stderr, "INJECTED") {
							break
						}
						// And a second attempt goes through whatever the first left.
						h.admin(argv[1:]...).ok()
					}
					if n == 1 {
						t.Errorf("no fault was injected at %s", syscall)
					}
				}
			})
		}
	}
}

func TestKeyAsCredential(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.addItem("token", canary)
		h.setPolicy(grant("g", "open", "token"))
		credentials := h.home + "/credentials"
		h.mkdir(credentials, h.ownerUID)
		h.write(credentials+"/abadge-sandbox.key", string(stateFile(h, "key")), h.ownerUID, 0o400)
		must(t, os.Remove(h.home+"/state/key"))
		h.admin("daemon").fails(1, "systemd credential")

		h.env = []string{"CREDENTIALS_DIRECTORY=" + credentials}
		h.start()
		h.admin("lock").ok()
		h.admin("unlock").ok()
		h.connect().exits(0, holdsValue(canary))
		h.stop()

		// A damaged item stops a rekey after it has written the new key.
		h.addItem("damaged", "x")
		h.tamper("items.db", `UPDATE items SET payload = substr(payload, 2) WHERE label = 'damaged'`)
		h.admin("rekey").fails(1, "nothing was changed")
		h.admin("item", "rm", "damaged").ok()
		h.env = nil
		wholeItems(h)
	})
}

func TestRestoreAfterInitRemembersCallsAndUses(t *testing.T) {
	t.Parallel()
	h, other := anyHost(t), anyHost(t)
	policy, once := effectGrant+"max_uses = 1", effect.with(args{"callId": "once"})
	h.serve(policy).exits(0, once)
	recipient, identity := ageKey(other)
	h.admin("backup", "--recipient", recipient, h.home+"/backup.age").ok()
	sealed, err := os.ReadFile(h.home + "/backup.age")
	must(t, err)

	// Its own store is moved away, as one does with a damaged one.
	key := stateFile(other, "key")
	must(t, os.Rename(other.home+"/state/items.db", other.home+"/moved.db"))
	other.adminWith(string(sealed), "restore", "--identity", identity, "-").ok()
	spared, _ := filepath.Glob(other.home + "/state/key.before-restore.*")
	if len(spared) != 1 || !bytes.Equal(stateFile(other, filepath.Base(spared[0])), key) {
		t.Errorf("the moved store's key is lost: %v", spared)
	}
	other.setPolicy(policy)
	other.start()
	c := other.connect()
	if c.exits(0, once); other.effects() != 0 {
		t.Error("the call ran again")
	}
	c.refused("PERMISSION_EXPIRED", "use_secret", effect)
}
