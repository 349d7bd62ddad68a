"""NMEA sentences, as a receiver would send them."""

import operator
from functools import reduce


def format_nmea_sentence(body):
    checksum = reduce(operator.xor, body.encode(), 0)
    return f"${body}*{checksum:02X}\r\n".encode()


def format_rmc_sentence(kmh, second=0.0, status="A"):
    utc_time = f"12{int(second // 60):02d}{second % 60:05.2f}"
    return format_nmea_sentence(
        f"GPRMC,{utc_time},{status},4630.0000,N,00630.0000,W,{kmh / 1.852:.3f},90.0,040127,,,A"
    )
