package brokertest

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// The accounts of an SSHD. Both accept its key and its password.
const (
	SSHUser      = "agent-2501"
	SSHOtherUser = "deploy"
)

// An SSHD is OpenSSH's server. Its accounts exist only in its own mount namespace.
type SSHD struct {
	Addr     string
	Dir      string // the server's files: host_ed25519, host_ecdsa, user_key, log
	Home     string
	Password string
	Key      string // a private key
}

// StartSSHD starts a server that allows every kind of forwarding, with more
// lines of sshd_config. They can name its directory as DIR.
func StartSSHD(t testing.TB, settings ...string) *SSHD {
	Need(t, "/usr/sbin/sshd", "openssh-server")
	if os.Geteuid() != 0 {
		missing(t, "root, to run sshd")
	}
	l, dir := Listen(t), Dir(t)
	s := &SSHD{Addr: l.Addr().String(), Dir: dir, Home: filepath.Join(dir, "home"), Password: "pw " + rand.Text()}
	Shell(dir, map[string]string{"PASSWORD": s.Password, "USERS": SSHUser + " " + SSHOtherUser}, `
		ssh-keygen -q -N '' -t ed25519 -f host_ed25519
		ssh-keygen -q -N '' -t ecdsa -f host_ecdsa
		ssh-keygen -q -N '' -t ed25519 -f user_key
		install -m 644 user_key.pub authorized_keys
		install -d -o 62501 -g 62501 home
		grep -E '^(root|sshd|nobody):' /etc/passwd >passwd
		chmod 644 passwd
		hash=$(openssl passwd -6 "$PASSWORD")
		for user in $USERS; do
			echo "$user:x:62501:62501::$PWD/home:/bin/sh" >>passwd
			echo "$user:$hash:20000::::::" >>shadow
		done`).Want(t, 0)
	s.Key = Read(t, filepath.Join(dir, "user_key"))
	// The first value of a setting holds.
	Write(t, filepath.Join(dir, "sshd_config"), strings.ReplaceAll(strings.Join(settings, "\n")+`
		HostKey DIR/host_ecdsa
		HostKey DIR/host_ed25519
		AuthorizedKeysFile DIR/authorized_keys
		StrictModes no
		AcceptEnv GREETING
		Subsystem sftp internal-sftp
		LogLevel VERBOSE
	`, "DIR", dir))
	Write(t, filepath.Join(dir, "log"), "")

	// One server for each connection, as under inetd: no port has to be guessed.
	Accept(t, l, func(ctx context.Context, conn net.Conn) {
		socket, err := conn.(*net.TCPConn).File()
		if err != nil {
			t.Error(err)
			return
		}
		conn.Close()
		cmd := exec.CommandContext(ctx, "unshare", "--mount", "sh", "-ec", `
			mount -n --bind passwd /etc/passwd
			mount -n --bind shadow /etc/shadow
			for dir in /run /var/log; do mount -n -t tmpfs -o mode=755 tmpfs $dir; done
			mkdir /run/sshd
			exec /usr/sbin/sshd -i -f "$PWD/sshd_config" -E "$PWD/log"`)
		cmd.Dir, cmd.Stdin, cmd.Stdout = dir, socket, socket
		err = cmd.Start()
		socket.Close()
		if err == nil {
			_ = cmd.Wait()
		}
	})
	return s
}

// KnownHosts returns a line that lists the server's Ed25519 key for host:port.
func (s *SSHD) KnownHosts(t testing.TB, host, port string) string {
	if port != "22" {
		host = fmt.Sprintf("[%s]:%s", host, port)
	}
	return host + " " + Read(t, filepath.Join(s.Dir, "host_ed25519.pub"))
}

// Attempts counts the keys and passwords that the server has been offered.
func (s *SSHD) Attempts(t testing.TB) int {
	log := Read(t, filepath.Join(s.Dir, "log"))
	return strings.Count(log, "Accepted p") + strings.Count(log, "Failed p")
}

// Running reports whether the process whose id is in the file name, in Home, lives.
func (s *SSHD) Running(name string) bool {
	pid, _ := os.ReadFile(filepath.Join(s.Home, name))
	// A zombie has no command line.
	line, _ := os.ReadFile("/proc/" + strings.TrimSpace(string(pid)) + "/cmdline")
	return len(pid) > 0 && len(line) > 0
}
