package ssh

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"

	"golang.org/x/crypto/ssh"

	"abadge-sandbox/internal/secret"
)

// login makes the keeper's own connection. The library authenticates only
// after the host key has been accepted.
func (b *Broker) login(ctx context.Context, a account) (*ssh.Client, error) {
	known, err := findHostKeys(b.knownHosts, a.Dest)
	if err != nil {
		return nil, err
	}
	auth, err := b.authMethods()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	conn, err := b.host.Dial(ctx, a.Dest)
	if err != nil {
		return nil, fmt.Errorf("cannot reach %s: %w", a.Dest, err)
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	verdict := make(chan error, 1) // of the first key exchange
	c, channels, requests, err := ssh.NewClientConn(conn, a.Dest, &ssh.ClientConfig{
		User:              a.User,
		Auth:              auth,
		HostKeyAlgorithms: known.algorithms(),
		HostKeyCallback: func(dest string, remote net.Addr, key ssh.PublicKey) error {
			err := known.verify(dest, remote, key)
			select {
			case verdict <- err:
			default:
			}
			return err
		},
	})
	if err == nil {
		// A Client refuses every channel and request that the host starts.
		return ssh.NewClient(c, channels, requests), nil
	}
	// The library's error may quote the host, which may quote the password.
	if mismatch, ok := errors.AsType[*ssh.AlgorithmNegotiationError](err); ok && mismatch.What == "host key" {
		return nil, fmt.Errorf("%w: %s has no key of a type that known_hosts lists for it", errHostKey, known.name)
	} else if ok {
		return nil, fmt.Errorf("%s offers no supported algorithm for %s", a.Dest, mismatch.What)
	}
	if len(verdict) == 0 {
		return nil, fmt.Errorf("%s did not complete an SSH handshake", a.Dest)
	}
	if err := <-verdict; err != nil {
		return nil, err
	}
	return nil, fmt.Errorf("%s did not accept the item's credential for %s", a.Dest, a.User)
}

func (b *Broker) authMethods() ([]ssh.AuthMethod, error) {
	if len(b.host.Fields["private_key"].Reveal()) > 0 {
		signer, err := b.signer()
		return []ssh.AuthMethod{ssh.PublicKeys(signer)}, err
	}
	password, asked := string(b.host.Fields["password"].TrimLine().Reveal()), false
	// Hosts that use PAM ask this way. A later question is for something else,
	// such as a second factor or a new password.
	answer := func(_, _ string, questions []string, echo []bool) ([]string, error) {
		if len(questions) == 0 {
			return nil, nil
		}
		if asked || len(questions) > 1 || echo[0] {
			return nil, errors.New("the host asks for more than a password")
		}
		asked = true
		return []string{password}, nil
	}
	return []ssh.AuthMethod{ssh.Password(password), ssh.KeyboardInteractive(answer)}, nil
}

func parseSigner(fields secret.Fields) (ssh.Signer, error) {
	key := bytes.TrimSpace(bytes.TrimPrefix(fields["private_key"].Reveal(), []byte(byteOrderMark)))
	signer, err := ssh.ParsePrivateKey(key)
	if _, ok := errors.AsType[*ssh.PassphraseMissingError](err); ok {
		passphrase := fields["passphrase"].TrimLine().Reveal()
		if len(passphrase) == 0 {
			return nil, errors.New("the item's private_key is encrypted, and it has no passphrase")
		}
		signer, err = ssh.ParsePrivateKeyWithPassphrase(key, passphrase)
	}
	if errors.Is(err, x509.IncorrectPasswordError) {
		return nil, errors.New("the item's passphrase does not open its private_key")
	} else if err != nil {
		return nil, errors.New("the item's private_key is not a private key in OpenSSH or PEM form")
	}
	public, _, _, _, _ := ssh.ParseAuthorizedKey(fields["public_key"].Reveal())
	if cert, ok := public.(*ssh.Certificate); ok {
		if signer, err = ssh.NewCertSigner(cert, signer); err != nil {
			return nil, errors.New("the certificate in the item's public_key is for another key")
		}
	}
	return signer, nil
}
