package egress

import (
	"crypto/x509"
	"sync"
)

// Roots returns a function that gives the CAs in files, and the system's if
// system is set. It does the work on its first call, since most runs make no
// connection before their command has started.
func Roots(system bool, files ...[]byte) func() *x509.CertPool {
	return sync.OnceValue(func() *x509.CertPool {
		pool := x509.NewCertPool()
		if system {
			// A host with no roots of its own trusts just the files.
			if all, err := x509.SystemCertPool(); err == nil {
				pool = all
			}
		}
		for _, pem := range files {
			pool.AppendCertsFromPEM(pem)
		}
		return pool
	})
}
