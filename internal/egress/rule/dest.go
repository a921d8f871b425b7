package rule

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// A Dest is a host and a TCP port. The host is a lower-case name, an IPv4
// address or, in a policy, "*." and a name, which covers every name below it.
type Dest struct {
	Host string `toml:"-"`
	Port uint16 `toml:"-"`
}

// ParseDest parses host:port.
func ParseDest(text string) (Dest, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		return Dest{}, errors.New("want host:port")
	}
	return newDest(host, port)
}

func newDest(host, port string) (Dest, error) {
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return Dest{}, errors.New("want a port from 1 to 65535")
	}
	if strings.Contains(host, ":") {
		return Dest{}, errors.New("sandboxes have no IPv6: give the address a name in [network] hosts")
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		if addr.IsUnspecified() || addr.IsMulticast() {
			return Dest{}, errors.New("want the address of one host")
		}
		return Dest{host, uint16(number)}, nil
	}
	below, wild := strings.CutPrefix(host, "*.")
	name, ok := Name(below)
	if !ok {
		return Dest{}, errors.New(`want a host name in ASCII, "*." and a name, or an IPv4 address`)
	}
	if wild {
		name = "*." + name
	}
	return Dest{name, uint16(number)}, nil
}

// Name returns a host name in lower case with no final dot. It refuses what a
// resolver might read as an address, such as 0x7f.1.
func Name(text string) (string, bool) {
	text = strings.TrimSuffix(text, ".")
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	last := ""
	for last = range strings.SplitSeq(text, ".") {
		if last == "" || len(last) > 63 || strings.Trim(last, letters+"0123456789-_") != "" {
			return "", false
		}
	}
	if _, err := strconv.ParseUint(last, 0, 64); err == nil || strings.Trim(last, "0123456789") == "" || len(text) > 253 {
		return "", false
	}
	return strings.ToLower(text), true
}

// Wild reports whether the host is a wildcard.
func (d Dest) Wild() bool { return strings.HasPrefix(d.Host, "*.") }

// Covers reports whether other is d or lies under d's wildcard.
func (d Dest) Covers(other Dest) bool {
	return d == other || d.Wild() && d.Port == other.Port && strings.HasSuffix(other.Host, d.Host[1:])
}

func (d Dest) String() string { return d.Host + ":" + strconv.Itoa(int(d.Port)) }

// MarshalText returns host:port.
func (d Dest) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText is ParseDest.
func (d *Dest) UnmarshalText(text []byte) (err error) {
	*d, err = ParseDest(strings.TrimSpace(string(text)))
	return err
}
