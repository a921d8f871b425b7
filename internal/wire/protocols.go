package wire

// SSH is where a grant's ssh leads.
type SSH struct {
	Hosts    []string   `json:"hosts"`
	Commands [][]string `json:"commands,omitempty"` // remote ones; none means any
}

// AWS is what a grant's aws may call.
type AWS struct {
	Region        string   `json:"region"`
	Services      []string `json:"services"`
	SessionPolicy string   `json:"sessionPolicy,omitempty"`
}

// Postgres is what a grant's postgres may open.
type Postgres struct {
	Host      string   `json:"host"`
	Databases []string `json:"databases"`
}
