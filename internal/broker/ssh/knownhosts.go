package ssh

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"path"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"abadge-sandbox/internal/policy/protocol"
)

const byteOrderMark = "\ufeff"

// hostKeys are what a known_hosts file says of one host. The knownhosts package
// reads only from paths, and does not tell which kinds of key to ask a host for.
type hostKeys struct {
	name                       string
	keys, authorities, revoked []ssh.PublicKey
}

// CheckKnownHosts reports the first listed host that file has no key for.
func CheckKnownHosts(r *protocol.SSH, file []byte) error {
	for _, dest := range r.Destinations() {
		if _, err := findHostKeys(file, dest); err != nil {
			return err
		}
	}
	return nil
}

func findHostKeys(file []byte, dest string) (*hostKeys, error) {
	h := &hostKeys{name: knownhosts.Normalize(dest)}
	for i, line := range strings.Split(strings.TrimPrefix(string(file), byteOrderMark), "\n") {
		fields, list := strings.Fields(line), &h.keys
		switch {
		case len(fields) == 0 || fields[0][0] == '#':
			continue
		case fields[0] == "@cert-authority":
			fields, list = fields[1:], &h.authorities
		case fields[0] == "@revoked":
			fields, list = fields[1:], &h.revoked
		}
		// A mistyped marker may be a revocation, so it is not passed over.
		if len(fields) < 3 || fields[0][0] == '@' {
			return nil, fmt.Errorf("known_hosts: line %d: want hosts, a key type and a key", i+1)
		}
		if list != &h.revoked && !matchHost(fields[0], h.name) {
			continue
		}
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(fields[1] + " " + fields[2]))
		if err != nil {
			return nil, fmt.Errorf("known_hosts: line %d: the key cannot be read", i+1)
		}
		*list = append(*list, key)
	}
	if len(h.keys)+len(h.authorities) == 0 {
		return nil, fmt.Errorf("known_hosts has no key for %s", h.name)
	}
	return h, nil
}

func matchHost(patterns, name string) bool {
	if hashed, ok := strings.CutPrefix(patterns, "|1|"); ok {
		encodedSalt, sum, _ := strings.Cut(hashed, "|")
		salt, err := base64.StdEncoding.DecodeString(encodedSalt)
		mac := hmac.New(sha1.New, salt)
		mac.Write([]byte(name))
		return err == nil && sum == base64.StdEncoding.EncodeToString(mac.Sum(nil))
	}
	matched := false
	for p := range strings.SplitSeq(strings.ToLower(patterns), ",") {
		p, negated := strings.CutPrefix(p, "!")
		if ok, _ := path.Match(strings.ReplaceAll(p, "[", `\[`), name); ok && negated {
			return false
		} else if ok {
			matched = true
		}
	}
	return matched
}

// algorithms are those that can be verified. Offered any other, a host might
// answer with a key of its own that the file happens not to list.
func (h *hostKeys) algorithms() []string {
	return slices.DeleteFunc(ssh.SupportedAlgorithms().HostKeys, func(algorithm string) bool {
		if strings.Contains(algorithm, "-cert-") {
			return len(h.authorities) == 0
		}
		if strings.HasPrefix(algorithm, "rsa-") {
			algorithm = ssh.KeyAlgoRSA
		}
		return !slices.ContainsFunc(h.keys, func(k ssh.PublicKey) bool { return k.Type() == algorithm })
	})
}

// verify is an ssh.HostKeyCallback.
func (h *hostKeys) verify(dest string, remote net.Addr, key ssh.PublicKey) error {
	plain, trusted := key, false
	if cert, ok := key.(*ssh.Certificate); ok {
		checker := ssh.CertChecker{IsHostAuthority: func(ca ssh.PublicKey, _ string) bool {
			return holds(h.authorities, ca) && !holds(h.revoked, ca)
		}}
		plain, trusted = cert.Key, checker.CheckHostKey(dest, remote, cert) == nil
	}
	switch {
	case holds(h.revoked, key) || holds(h.revoked, plain):
		return fmt.Errorf("%w: known_hosts revokes the key of %s", errHostKey, h.name)
	case !trusted && !holds(h.keys, plain):
		return fmt.Errorf("%w: %s showed %s, which known_hosts does not accept", errHostKey, h.name, ssh.FingerprintSHA256(plain))
	}
	return nil
}

var errHostKey = errors.New("wrong host key")

func holds(keys []ssh.PublicKey, key ssh.PublicKey) bool {
	return slices.ContainsFunc(keys, func(k ssh.PublicKey) bool { return bytes.Equal(k.Marshal(), key.Marshal()) })
}
