# The API. It asks the database at "db". Run it again with -var version=2 for a rolling update.
variable "version" {
  default = "1"
}

job "api" {
  namespace = "shop"

  update {
    max_parallel     = 1
    min_healthy_time = "2s"
  }

  group "api" {
    count = 2

    # An instance runs on until every node has stopped sending to it.
    shutdown_delay = "2s"

    spread {
      attribute = "${node.unique.id}"
    }

    network {
      mode = "cni/mesh"

      port "http" {
        to = 8080
      }
    }

    service {
      provider = "nomad"
      name     = "api"
      port     = "http"

      check {
        type     = "http"
        path     = "/health"
        interval = "2s"
        timeout  = "2s"
      }
    }

    task "api" {
      driver = "docker"

      config {
        image = "busybox:1.37"
        init  = true
        args  = ["httpd", "-f", "-p", "8080", "-h", "/local"]
      }

      template {
        destination = "local/health"
        data        = "{{ env \"NOMAD_ALLOC_ID\" }}\n"
      }

      template {
        destination = "local/cgi-bin/index.cgi"
        perms       = "755"
        data        = <<-END
          #!/bin/sh
          answer=$(wget -q -O - http://db/stock) || { printf 'Status: 502\r\n\r\n'; exit; }
          printf 'Content-Type: text/plain\r\n\r\n'
          echo "$answer, says API version ${var.version}"
        END
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
