package egress

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"sync"
	"time"
)

const maxLeaves = 1024

// A CA signs the certificates that sandboxes see. Its key exists only in the
// keeper's memory, and only sandboxes trust it.
type CA struct {
	cert         *x509.Certificate
	key, leafKey *ecdsa.PrivateKey
	pem          string

	mu     sync.Mutex
	leaves map[string]*tls.Certificate
}

// NewCA makes a CA with fresh keys.
func NewCA() (*CA, error) {
	ca := &CA{leaves: map[string]*tls.Certificate{}}
	var err error
	if ca.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	if ca.leafKey, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "abadge-sandbox broker"},
		NotBefore: time.Now().AddDate(0, 0, -1),
		NotAfter:  time.Now().AddDate(10, 0, 0),
		KeyUsage:  x509.KeyUsageCertSign,

		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, &ca.key.PublicKey, ca.key)
	if err != nil {
		return nil, err
	}
	ca.pem = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	// Parsing yields the key identifier, which leaves must name for Python 3.13.
	ca.cert, err = x509.ParseCertificate(der)
	return ca, err
}

// PEM returns the CA's certificate.
func (ca *CA) PEM() string { return ca.pem }

// Certificate returns a certificate for a host name or address.
func (ca *CA) Certificate(host string) (*tls.Certificate, error) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	if leaf := ca.leaves[host]; leaf != nil {
		return leaf, nil
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"abadge-sandbox"}},
		NotBefore:   ca.cert.NotBefore,
		NotAfter:    ca.cert.NotAfter,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.cert, &ca.leafKey.PublicKey, ca.key)
	if err != nil {
		return nil, err
	}
	if len(ca.leaves) >= maxLeaves {
		clear(ca.leaves)
	}
	ca.leaves[host] = &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: ca.leafKey}
	return ca.leaves[host], nil
}
