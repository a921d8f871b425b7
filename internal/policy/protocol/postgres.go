package protocol

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"unicode"
)

// MaxDatabaseName is where the server cuts a name short, making it another database's.
const MaxDatabaseName = 63

// PostgresConfig is a grant's postgres table.
type PostgresConfig struct {
	Host      string   `toml:"host"`
	Databases []string `toml:"databases"`
}

// Postgres is a checked PostgresConfig.
type Postgres struct {
	PostgresConfig
	Dest, Name, Port string // Host in its canonical form, and its parts
}

// Compile checks c.
func (c PostgresConfig) Compile() (*Postgres, error) {
	dest, err := ParseDest(c.Host, "5432")
	if err != nil {
		return nil, fmt.Errorf("host: %w", err)
	}
	if len(c.Databases) == 0 {
		return nil, errors.New("databases: want at least one name")
	}
	for i, name := range c.Databases {
		if name == "" || name == "*" || len(name) > MaxDatabaseName || strings.ContainsFunc(name, unicode.IsControl) {
			return nil, fmt.Errorf("databases: entry %d: want one exact name of at most %d bytes", i+1, MaxDatabaseName)
		}
	}
	name, port, _ := net.SplitHostPort(dest)
	return &Postgres{c, dest, name, port}, nil
}

// Destinations returns the server's host:port.
func (r *Postgres) Destinations() []string { return []string{r.Dest} }
