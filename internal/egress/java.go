package egress

import (
	"crypto/sha1"
	"encoding/binary"
	"slices"
)

// JavaStore returns a Java key store (JKS) that holds just the CA. Java reads no
// PEM bundle.
func (ca *CA) JavaStore() []byte {
	be := binary.BigEndian
	text := func(b []byte, s string) []byte { return append(be.AppendUint16(b, uint16(len(s))), s...) }
	var b []byte
	for _, word := range []uint32{0xfeedfeed, 2, 1, 2} { // magic, version, entries, a trusted certificate
		b = be.AppendUint32(b, word)
	}
	b = be.AppendUint64(text(b, "abadge-sandbox"), uint64(ca.cert.NotBefore.UnixMilli()))
	b = append(be.AppendUint32(text(b, "X.509"), uint32(len(ca.cert.Raw))), ca.cert.Raw...)
	// The format's checksum: its customary password in UTF-16, and a fixed phrase.
	sum := sha1.Sum(slices.Concat([]byte("\x00c\x00h\x00a\x00n\x00g\x00e\x00i\x00tMighty Aphrodite"), b))
	return append(b, sum[:]...)
}
